package node

import (
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"path/filepath"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// Probes report to the test over HTTP: a lifecycle hook has no log, and a
// short-lived pod's goes with it.
const reportAddress = lab.GatewayIPv4 + ":8080"

// Task is what a probe does, with a real SDK and its default settings.
type Task string

// The probe's tasks, and the Result of each.
const (
	AWSCredentials Task = "aws"     // the role's name
	AzureToken     Task = "azure"   // the client id
	GoogleToken    Task = "gcp"     // the service account's email
	FindVPC        Task = "vpc"     // region and VPC id, as the AWS Load Balancer Controller finds them
	DescribeDisks  Task = "volumes" // instance id and attachment counts, as the EBS CSI driver finds them
)

// Report is what a probe found.
type Report struct {
	From netip.Addr
	// Sandbox is the file name of the pod's network namespace.
	Sandbox string
	// Created is when the runtime made the probe's process, to within 10 ms. Its first instruction came later.
	Created time.Time
	Took    time.Duration
	Result  string
	Err     error
}

// Probe is the command by which a container does a task first thing, and
// reports under a name that is the test's to choose.
func Probe(task Task, name string) []string {
	return []string{"probe", string(task), "http://" + reportAddress + "/" + name}
}

type taskReport struct {
	Report
	task Task
}

func (c *Cluster) receiveReport(_ http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	result, _ := io.ReadAll(r.Body)
	report := taskReport{task: Task(query.Get("task"))}
	report.From, report.Result = netip.MustParseAddrPort(r.RemoteAddr).Addr(), string(result)
	report.Sandbox = filepath.Base(c.sandboxOf(report.From.String()))
	report.Took, report.Err = time.ParseDuration(query.Get("took"))
	report.Created, _ = time.Parse(time.RFC3339Nano, query.Get("created")) // only the Go probe sends it
	if query.Has("failed") {
		report.Result, report.Err = "", fmt.Errorf("%s", result)
	}
	c.reports.Store(strings.TrimPrefix(r.URL.Path, "/"), report)
}

// TakeReport returns the report of that name, once, if it has come.
func (c *Cluster) TakeReport(name string) (Report, bool) {
	stored, found := c.reports.LoadAndDelete(name)
	if !found {
		return Report{}, false
	}
	report := stored.(taskReport)
	switch {
	case report.Err != nil:
	case report.task == AWSCredentials:
		report.Result, report.Err = c.roleOfKey(report.Result)
	case report.task == AzureToken:
		claims, err := emulator.ParseClaims(report.Result)
		report.Result, report.Err = claims.ClientID, err
	case report.task == GoogleToken:
		token, _ := c.Google.Token(report.Result)
		report.Result = token.Holder
	}
	return report.Report, true
}

// AwaitReport waits for the report of that name.
func (c *Cluster) AwaitReport(name string) (report Report) {
	c.t.Helper()
	c.Eventually(func() error {
		var found bool
		if report, found = c.TakeReport(name); !found {
			return fmt.Errorf("%s has not reported", name)
		}
		return nil
	})
	return report
}
