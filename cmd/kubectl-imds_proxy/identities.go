package main

import (
	"cmp"
	"context"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

func newIdentitiesCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	return askNodes(&cobra.Command{
		Use:   "identities [IDENTITY]",
		Short: "List who holds which identity",
		Long: `Identities lists the running pods that the nodes have given an identity, in all
namespaces unless --namespace names one. IDENTITY is a role's ARN or name, a client
id, a Google service account, or "node". It exits 1 if a proxy does not answer.`,
		Example: `  kubectl imds-proxy identities
  kubectl imds-proxy identities payments-api
  kubectl imds-proxy identities node -n kube-system -o json`,
		Args: cobra.MaximumNArgs(1),
	}, kubectl, answerTimeout, func(ctx context.Context, f *fleet, args []string) (result, error) {
		return askIdentities(ctx, f, strings.TrimSpace(strings.Join(args, "")), *kubectl.Namespace)
	})
}

// identitiesReport says which pods hold which identity, as the nodes have decided.
type identitiesReport struct {
	coverage
	Holders []*identityHolder `json:"holders"`
}

// An identityHolder is the pods of one service account that have an identity from one source.
type identityHolder struct {
	Identity       string      `json:"identity"`
	Namespace      string      `json:"namespace"`
	ServiceAccount string      `json:"serviceAccount"`
	Source         string      `json:"source"`
	Pods           []podOnNode `json:"pods"`
}

type podOnNode struct {
	Name string `json:"name"`
	Node string `json:"node"`
}

// askIdentities lists the holders of the wanted identity in a namespace. An empty identity or
// namespace matches all.
func askIdentities(ctx context.Context, f *fleet, wanted, namespace string) (result, error) {
	answers, covered, err := f.statuses(ctx)
	if err != nil {
		return nil, err
	}
	list := &identitiesReport{coverage: covered, Holders: []*identityHolder{}}
	holders := map[[4]string]*identityHolder{}
	for _, a := range answers {
		for _, pod := range a.value.Pods {
			for identity, source := range heldBy(pod) {
				if wanted != "" && !isNameOf(wanted, identity) || namespace != "" && pod.Namespace != namespace {
					continue
				}
				key := [4]string{identity, pod.Namespace, pod.ServiceAccount, source}
				if holders[key] == nil {
					holders[key] = &identityHolder{Identity: identity, Namespace: pod.Namespace, ServiceAccount: pod.ServiceAccount, Source: source}
					list.Holders = append(list.Holders, holders[key])
				}
				holders[key].Pods = append(holders[key].Pods, podOnNode{pod.Pod, a.node.Name})
			}
		}
	}
	slices.SortStableFunc(list.Holders, func(a, b *identityHolder) int {
		return cmp.Or(cmp.Compare(a.Identity, b.Identity), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.ServiceAccount, b.ServiceAccount))
	})
	return list, nil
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

// isNameOf reports whether wanted is the whole identity, or all that follows a slash in it.
// It ignores case, as IAM and Entra do.
func isNameOf(wanted, identity string) bool {
	return strings.HasSuffix("/"+strings.ToLower(identity), "/"+strings.ToLower(wanted))
}

// Print writes a line for each holder.
func (list *identitiesReport) Print(w io.Writer) {
	p := report.NewPage(w)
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
		p.Row(h.Identity, h.Namespace, cmp.Or(h.ServiceAccount, "-"), h.Source, strconv.Itoa(len(pods)), firstFew(pods, 2))
	}
	if list.Answered < list.Nodes {
		p.Row()
		list.printCoverage(p)
	}
}
