// Command imds-proxy gives each pod its own cloud identity at the metadata address.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/imds-proxy/imds-proxy/cmd/internal/cli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	context.AfterFunc(ctx, stop) // so that a second signal ends the process at once
	os.Exit(cli.ExitCode(newCommand().ExecuteContext(ctx)))
}
