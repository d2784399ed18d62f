// Command probe is a pod's first instruction: it does one task with a cloud's
// SDK at its default settings, and posts the outcome to the test.
package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "probe:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if os.Getenv("IMDS_LAB_POD") == "" {
		return errors.New("refusing to run outside a pod of the lab, where the metadata address may be real")
	}
	tasks := map[string]func(context.Context) (string, error){
		"aws": awsCredentials, "azure": azureToken, "gcp": googleToken, "vpc": findVPC, "volumes": describeDisks,
	}
	if len(args) != 2 || tasks[args[0]] == nil {
		return errors.New("usage: probe aws|azure|gcp|vpc|volumes REPORT_URL")
	}
	start := time.Now()
	result, err := tasks[args[0]](context.Background())
	query := url.Values{"task": {args[0]}, "took": {time.Since(start).String()}}
	if err != nil {
		result = err.Error()
		query.Set("failed", "")
	}
	at, err := created()
	if err != nil {
		return err
	}
	query.Set("created", at.Format(time.RFC3339Nano))
	response, err := http.Post(args[1]+"?"+query.Encode(), "text/plain", strings.NewReader(result))
	if err != nil {
		return err
	}
	return response.Body.Close()
}

// created is when this process was made. The kernel counts that in hundredths of a second since the boot.
func created() (time.Time, error) {
	now := time.Now()
	uptime, uptimeErr := os.ReadFile("/proc/uptime")
	stat, statErr := os.ReadFile("/proc/self/stat")
	if err := errors.Join(uptimeErr, statErr); err != nil {
		return now, err
	}
	const startTimeField = 21
	var hundredths, seconds float64
	_, err := fmt.Sscan(strings.Fields(string(stat))[startTimeField]+" "+string(uptime), &hundredths, &seconds)
	return now.Add(time.Duration((hundredths/100 - seconds) * float64(time.Second))), err
}
