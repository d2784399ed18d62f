package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"strings"
	"syscall"
	"time"

	"github.com/imds-proxy/imds-proxy/proxy/report"
	"github.com/imds-proxy/imds-proxy/proxy/upgrade"
)

// FetchReadiness asks the process that holds the control socket whether it is ready.
func FetchReadiness(ctx context.Context, stateDir string) (*report.Readiness, error) {
	return call[report.Readiness](ctx, stateDir, http.MethodGet, routeReady)
}

// FetchStatus asks the running proxy for its status.
func FetchStatus(ctx context.Context, stateDir string) (*report.Status, error) {
	return call[report.Status](ctx, stateDir, http.MethodGet, routeStatus)
}

// FetchExplanation asks the running proxy about NAMESPACE/POD or an address.
func FetchExplanation(ctx context.Context, stateDir, target string) (*report.Explanation, error) {
	return call[report.Explanation](ctx, stateDir, http.MethodGet, routeExplain+"?target="+url.QueryEscape(target))
}

// Forget has the running proxy drop what it has cached for an identity.
func Forget(ctx context.Context, stateDir, identity string) (*report.Forgotten, error) {
	return call[report.Forgotten](ctx, stateDir, http.MethodPost, routeForget+"?identity="+url.QueryEscape(identity))
}

// Release tells the running proxy, if there is one, to stop repairing its rules.
func Release(ctx context.Context, stateDir string) error {
	if _, err := call[struct{}](ctx, stateDir, http.MethodPost, routeRelease); !errors.Is(err, report.ErrNotRunning) {
		return err
	}
	return nil
}

func call[T any](ctx context.Context, stateDir, method, route string) (*T, error) {
	dir := upgrade.Dir(stateDir)
	socket := dir.Path(upgrade.ControlSocket)
	client := http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return dir.Dial(ctx, "unix", upgrade.ControlSocket)
		},
	}}
	request, err := http.NewRequestWithContext(ctx, method, "http://imds-proxy"+route, nil)
	if err != nil {
		return nil, err
	}
	reply, err := client.Do(request)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("%w: nothing answers at %s; run this on the node or in the proxy's pod, with the --state-dir of serve",
			report.ErrNotRunning, socket)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("permission denied at %s; run this as root", socket)
	case err != nil:
		return nil, fmt.Errorf("asking the proxy at %s: %w", socket, errors.Unwrap(err))
	}
	defer reply.Body.Close()

	switch reply.StatusCode {
	case http.StatusOK:
		answer := new(T)
		if err := json.NewDecoder(reply.Body).Decode(answer); err != nil {
			return nil, fmt.Errorf("reading the proxy's answer at %s: %w", socket, err)
		}
		return answer, nil
	case http.StatusNotFound:
		return nil, fmt.Errorf("%w: the process at %s has uninstalled it, or is a release without this command", report.ErrNotRunning, socket)
	default:
		text, _ := io.ReadAll(io.LimitReader(reply.Body, 8<<10)) // a part of the reason is better than none
		return nil, errors.New(strings.TrimSpace(string(text)))
	}
}
