// Command kubectl-imds_proxy is the plugin that kubectl runs as "kubectl imds-proxy".
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/imds-proxy/imds-proxy/cmd/internal/cli"
)

func main() {
	// client-go logs each stream that a timeout cuts, which the report already names.
	klog.SetLogger(logr.Discard())
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGHUP, os.Interrupt)
	context.AfterFunc(ctx, stop) // so that a second signal ends the process at once
	os.Exit(cli.ExitCode(newCommand().ExecuteContext(ctx)))
}
