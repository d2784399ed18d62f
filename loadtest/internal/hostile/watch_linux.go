package hostile

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// Watch runs status and scrapes the metrics once a second, as a worried operator might,
// until ctx ends or one of them fails. The command goes through run.
func (n *Node) Watch(ctx context.Context, run func(*lab.Cmd) error) error {
	for tick := time.Tick(time.Second); ; {
		if err := errors.Join(n.status(run), n.scrape()); err != nil {
			return err
		}
		select {
		case <-tick:
		case <-ctx.Done():
			return nil
		}
	}
}

func (n *Node) status(run func(*lab.Cmd) error) error {
	var complaints lab.Transcript
	cmd := n.CLI("status")
	cmd.Stderr = &complaints
	if err := run(cmd); err != nil {
		return fmt.Errorf("status: %w: %s", err, &complaints)
	}
	return nil
}

func (n *Node) scrape() error {
	reply, err := n.Node.Try(context.Background(), http.MethodGet, lab.AdminURL+"/metrics")
	if err == nil && reply.Status != http.StatusOK {
		return fmt.Errorf("a scrape got %v", reply)
	}
	return err
}
