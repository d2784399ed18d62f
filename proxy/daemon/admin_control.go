package daemon

import (
	"encoding/json"
	"net/http"

	"github.com/go-chi/chi/v5"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// The routes of the control socket. A command of one release may talk to a
// proxy of another, so they carry a version.
const (
	routeReady   = "/v1/ready"
	routeStatus  = "/v1/status"
	routeExplain = "/v1/explain"
	routeForget  = "/v1/forget"
	routeRelease = "/v1/release"
)

// Proxy is what the control socket asks of the running process.
type Proxy interface {
	Readiness() report.Readiness
	Status() *report.Status
	// Explain takes NAMESPACE/POD or an address.
	Explain(target string) (*report.Explanation, error)
	// Forget drops what is cached for an identity.
	Forget(identity string) (*report.Forgotten, error)
	// Release returns once the process will write no more rules.
	Release()
}

// ReadyHandler serves the control socket of a process that answers no pods.
func ReadyHandler(readiness func() report.Readiness) chi.Router {
	router := chi.NewRouter()
	router.Get(routeReady, func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(readiness())
	})
	return router
}

// ControlHandler serves the control socket, which only the proxy's user can open.
func ControlHandler(proxy Proxy) http.Handler {
	router := ReadyHandler(proxy.Readiness)
	router.Get(routeStatus, func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(proxy.Status())
	})
	router.Get(routeExplain, func(w http.ResponseWriter, r *http.Request) {
		answer(w, proxy.Explain, r.URL.Query().Get("target"))
	})
	router.Post(routeForget, func(w http.ResponseWriter, r *http.Request) {
		answer(w, proxy.Forget, r.URL.Query().Get("identity"))
	})
	router.Post(routeRelease, func(w http.ResponseWriter, _ *http.Request) {
		proxy.Release()
		_ = json.NewEncoder(w).Encode(struct{}{})
	})
	return router
}

func answer[T any](w http.ResponseWriter, ask func(string) (*T, error), question string) {
	result, err := ask(question)
	if err != nil {
		http.Error(w, err.Error(), http.StatusUnprocessableEntity)
		return
	}
	_ = json.NewEncoder(w).Encode(result)
}
