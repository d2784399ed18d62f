package fleet

import (
	"cmp"
	"context"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Identities says who holds what, as the nodes have decided.
type Identities struct {
	Coverage
	Holders []*Holder `json:"holders"`
}

// Holder is the pods of one service account that have an identity from one source.
type Holder struct {
	Identity       string      `json:"identity"`
	Namespace      string      `json:"namespace"`
	ServiceAccount string      `json:"serviceAccount"`
	Source         string      `json:"source"`
	Pods           []PodOnNode `json:"pods"`
}

// PodOnNode names a pod and its node.
type PodOnNode struct {
	Name string `json:"name"`
	Node string `json:"node"`
}

// Identities lists the holders of one identity, in one namespace; either may be
// empty for all. An identity is named in full, or by what follows a slash in it.
func (f *Fleet) Identities(ctx context.Context, wanted, namespace string) (*Identities, error) {
	answers, coverage, err := f.statuses(ctx)
	if err != nil {
		return nil, err
	}
	result := &Identities{Coverage: coverage, Holders: []*Holder{}}
	holders := map[[4]string]*Holder{}
	for _, a := range answers {
		for _, pod := range a.value.Pods {
			for identity, source := range heldBy(pod) {
				if wanted != "" && !names(wanted, identity) || namespace != "" && pod.Namespace != namespace {
					continue
				}
				key := [4]string{identity, pod.Namespace, pod.ServiceAccount, source}
				if holders[key] == nil {
					holders[key] = &Holder{Identity: identity, Namespace: pod.Namespace, ServiceAccount: pod.ServiceAccount, Source: source}
					result.Holders = append(result.Holders, holders[key])
				}
				holders[key].Pods = append(holders[key].Pods, PodOnNode{pod.Pod, a.node.name()})
			}
		}
	}
	slices.SortStableFunc(result.Holders, func(a, b *Holder) int {
		return cmp.Or(cmp.Compare(a.Identity, b.Identity), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.ServiceAccount, b.ServiceAccount))
	})
	return result, nil
}

// heldBy maps each of a pod's identities to its source.
func heldBy(pod report.PodStatus) map[string]string {
	if pod.HostNetwork {
		return map[string]string{string(providers.ViaNode): "hostNetwork"}
	}
	held := map[string]string{}
	for _, cloud := range pod.Clouds {
		for _, identity := range cloud.Identities {
			held[identity] = cloud.Source
		}
	}
	return held
}

// names ignores case, as IAM and Entra do.
func names(wanted, identity string) bool {
	return strings.HasSuffix("/"+strings.ToLower(identity), "/"+strings.ToLower(wanted))
}

// Print writes a line for each holder.
func (list *Identities) Print(w io.Writer) {
	p := report.NewPage(w, time.Now())
	defer p.Flush()
	if len(list.Holders) == 0 {
		p.Row("No running pod has such an identity.")
	} else {
		p.Row("IDENTITY", "NAMESPACE", "SERVICE ACCOUNT", "FROM", "PODS", "NAMES")
	}
	for _, h := range list.Holders {
		var pods []string
		for _, pod := range h.Pods {
			pods = append(pods, pod.Name)
		}
		p.Row(h.Identity, h.Namespace, cmp.Or(h.ServiceAccount, "-"), h.Source, strconv.Itoa(len(pods)), brief(pods, 2))
	}
	if list.Answered < list.Nodes {
		p.Row()
		list.printCoverage(p)
	}
}
