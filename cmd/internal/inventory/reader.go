// Package inventory reads a whole cluster for the commands that run off the
// nodes: its workloads, what names their identities, and the proxy's own
// DaemonSets. It changes nothing.
package inventory

import (
	"context"
	"fmt"
	"path"
	"strings"

	"github.com/imds-proxy/imds-proxy/proxy/kube"
)

// Reader lists objects until its first failure.
type Reader struct {
	Client *kube.Client
	// Progress hears of each kind of object before it is listed, and after each page.
	Progress func(text string)

	// Unread holds the paths of optional kinds that this user may not list.
	Unread []string
	Err    error
}

// Need says whether the work can go on without a kind of object.
type Need bool

// The needs.
const (
	Required Need = true
	Optional Need = false
)

// List returns the objects at a path. A kind that is not installed has none.
func List[T any](ctx context.Context, r *Reader, at string, need Need) (items []T) {
	if r.Err != nil {
		return nil
	}
	resource := path.Base(at)
	r.Progress("reading " + resource)
	err := kube.Pages(ctx, r.Client, at, nil, func(page []T) {
		items = append(items, page...)
		r.Progress(fmt.Sprintf("reading %s: %d", resource, len(items)))
	})
	switch {
	case err == nil:
		return items
	case kube.IsNotFound(err) && strings.HasPrefix(at, "/apis/"):
	case kube.IsForbidden(err) && need == Optional:
		r.Unread = append(r.Unread, at)
	case kube.IsForbidden(err):
		r.Err = fmt.Errorf("%w; use a context that may list %s in every namespace", err, resource)
	default:
		r.Err = fmt.Errorf("listing %s at %s: %w", resource, r.Client.Server(), err)
	}
	return nil
}
