package load

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/hostile"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
)

// HelperCommand is the hidden subcommand that must call [RunHelper].
const HelperCommand = "load-helper"

// Helpers are the parts of a scenario that need a process of their own.
const (
	bareHelper  = "bare"
	sendHelper  = "send"
	siegeHelper = "siege"
)

// sending is the job of a helper that sends requests from inside a pod. It prints
// a [traffic.Result], unless a request fails.
type sending struct {
	Request     traffic.Request
	Connections int
	Duration    time.Duration
}

// siege is the job of a helper that sends for the pods of a hostile namespace.
type siege struct {
	Streams  []hostile.Stream
	Duration time.Duration
}

func helper[Job replies | sending | siege](n *lab.Namespace, name string, job Job) *lab.Cmd {
	text, _ := json.Marshal(job) // plain data
	cmd := n.Self(HelperCommand, name)
	cmd.Stdin = bytes.NewReader(text)
	return cmd
}

// RunHelper reads a helper's job, and does it.
func RunHelper(name string, job io.Reader, out io.Writer) error {
	if err := lab.CheckInside(); err != nil {
		return err
	}
	switch name {
	case bareHelper:
		return decodeThen(job, serveBare)
	case sendHelper:
		return decodeThen(job, func(s sending) error {
			result := traffic.RunFor(s.Duration, traffic.FromHere(s.Connections, s.Request), 0)
			if result.Err != nil {
				return result.Err
			}
			return json.NewEncoder(out).Encode(result)
		})
	case siegeHelper:
		return decodeThen(job, func(s siege) error {
			ctx, cancel := context.WithTimeout(context.Background(), s.Duration)
			defer cancel()
			hostile.Send(ctx, s.Streams)
			return nil
		})
	}
	return fmt.Errorf("there is no helper %q", name)
}

func decodeThen[Job replies | sending | siege](input io.Reader, do func(Job) error) error {
	var job Job
	if err := json.NewDecoder(input).Decode(&job); err != nil {
		return err
	}
	return do(job)
}

// sendFromInside is one turn of a call that opens a connection for each request. From
// outside, entering the pod for each would take an eighth of the generator's time.
func (b *bench) sendFromInside(c call) (result traffic.Result) {
	out := helper(c.pod.Namespace, sendHelper, sending{c.request, c.connections, b.Duration}).MustOutput()
	if err := json.Unmarshal([]byte(out), &result); err != nil || result.Limited > 0 {
		b.t.Fatalf("the generator in %s reports %s (%v)", c.pod.Name, out, err)
	}
	return result
}
