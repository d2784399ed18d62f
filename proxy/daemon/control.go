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

	"github.com/go-chi/chi/v5"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/proxy/report"
	"github.com/imds-proxy/imds-proxy/proxy/upgrade"
)

// These are the routes of the control socket, which only the proxy's user can open. A command may
// talk to a proxy of another release, so the routes carry a version.
const (
	routeReady   = "/v1/ready"
	routeStatus  = "/v1/status"
	routeExplain = "/v1/explain"
	routeForget  = "/v1/forget"
	routeRetire  = "/v1/release"
)

func (d *Daemon) serveControl(listener net.Listener) {
	router := chi.NewRouter()
	router.Get(routeReady, answer(func(url.Values) (report.Readiness, error) { return d.readiness(), nil }))
	router.Get(routeStatus, answer(func(url.Values) (*report.Status, error) { return d.status(), nil }))
	router.Get(routeExplain, answer(func(query url.Values) (*report.Explanation, error) { return d.explain(query.Get("target")) }))
	router.Post(routeForget, answer(func(query url.Values) (*report.Forgotten, error) { return d.forget(query.Get("identity")) }))
	router.Post(routeRetire, answer(func(url.Values) (struct{}, error) {
		d.retire()
		return struct{}{}, nil
	}))
	if err := serveHTTP(listener, router); err != nil {
		d.log.Error("the control socket has failed; restart the proxy", zap.Error(err))
	}
}

// answer makes a handler that replies with a result as JSON, or with an error's text.
func answer[T any](handle func(query url.Values) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		result, err := handle(r.URL.Query())
		if err != nil {
			http.Error(w, err.Error(), http.StatusUnprocessableEntity)
			return
		}
		_ = json.NewEncoder(w).Encode(result)
	}
}

// FetchReadiness asks the process that holds the control socket whether it is ready.
func FetchReadiness(ctx context.Context, dir upgrade.Dir) (*report.Readiness, error) {
	return call[report.Readiness](ctx, dir, http.MethodGet, routeReady)
}

// FetchStatus asks the running proxy for its status.
func FetchStatus(ctx context.Context, dir upgrade.Dir) (*report.Status, error) {
	return call[report.Status](ctx, dir, http.MethodGet, routeStatus)
}

// FetchExplanation asks the running proxy about NAMESPACE/POD or an address.
func FetchExplanation(ctx context.Context, dir upgrade.Dir, target string) (*report.Explanation, error) {
	return call[report.Explanation](ctx, dir, http.MethodGet, routeExplain+"?target="+url.QueryEscape(target))
}

// Forget has the running proxy drop what it has cached for an identity.
func Forget(ctx context.Context, dir upgrade.Dir, identity string) (*report.Forgotten, error) {
	return call[report.Forgotten](ctx, dir, http.MethodPost, routeForget+"?identity="+url.QueryEscape(identity))
}

// Retire tells the running proxy, if there is one, to stop repairing its rules.
func Retire(ctx context.Context, dir upgrade.Dir) error {
	if _, err := call[struct{}](ctx, dir, http.MethodPost, routeRetire); !errors.Is(err, report.ErrNotRunning) {
		return err
	}
	return nil
}

func call[T any](ctx context.Context, dir upgrade.Dir, method, route string) (*T, error) {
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
	case http.StatusNotFound: // KeepClean serves no route but routeReady
		return nil, fmt.Errorf("%w: the process at %s has uninstalled it", report.ErrNotRunning, socket)
	default:
		text, _ := io.ReadAll(io.LimitReader(reply.Body, 8<<10)) // a part of the reason is better than none
		return nil, errors.New(strings.TrimSpace(string(text)))
	}
}
