package hostile

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/traffic"
	"github.com/imds-proxy/imds-proxy/providers"
)

// AzureToken asks for a token for a resource that has the name in it.
func AzureToken(name string) traffic.Request {
	path := strings.Replace(lab.AzureTokenPath, lab.AzureResource, resource(name), 1)
	return traffic.Request{Path: path, Headers: []string{lab.AzureHeader}, Want: "access_token"}
}

// GoogleIDToken asks for an ID token for an audience that has the name in it.
func GoogleIDToken(name string) traffic.Request {
	return traffic.Request{Path: lab.GoogleAccountPath + "identity?audience=" + resource(name), Headers: []string{lab.GoogleHeader}, Want: "eyJ"}
}

// Streams returns all that the hostile pods are to [Send]. It first has the cycled tokens cached.
func (n *Node) Streams() (streams []Stream) {
	n.t.Helper()
	n.cacheCycledTokens()
	add := func(pods []*lab.Pod, s Stream) {
		for _, pod := range pods {
			s.Netns = pod.NetnsPath
			streams = append(streams, s)
		}
	}
	forgers := func(atFullSize int) []*lab.Pod { return n.forgers[:max(1, atFullSize*len(n.forgers)/Forgers)] }

	// With four connections, a pod keeps asking while earlier requests wait.
	add(n.forgers, Stream{Name: "new resources", Request: AzureToken(number), Connections: 4, Rate: 2, Cycle: endless})
	add(n.forgers, Stream{Name: "new audiences", Request: GoogleIDToken(number), Connections: 4, Rate: 2, Cycle: endless})
	for _, pod := range n.forgers {
		role := traffic.Request{Path: lab.RolesPath + MadeUp, Headers: []string{pod.TokenHeader()}}
		add([]*lab.Pod{pod}, Stream{Name: "a refused role", Request: role, Connections: 1, Rate: 2})
	}
	add([]*lab.Pod{n.cycler}, Stream{Name: "cached tokens in turn", Request: AzureToken(number), Connections: 1, Rate: 100, Cycle: cycledTokens})
	// One of these pods has the most failures to report, and the other the most tokens.
	add([]*lab.Pod{n.forgers[len(n.forgers)-1], n.asker}, Stream{Name: "whoami", Request: traffic.Request{Path: "/imds-proxy/whoami"}, Connections: 200})
	if n.home == providers.Azure {
		odd := traffic.Request{Path: "/metadata/instance?api-version=" + number + "-01-02", Headers: []string{lab.AzureHeader}}
		add(forgers(60), Stream{Name: "odd API versions", Request: odd, Connections: 2, Rate: 2, Cycle: 9000})
	} else {
		add(forgers(12), Stream{Name: "replies of 1 MiB", Request: traffic.Request{Path: largePaths + number}, Connections: 2, Rate: 10, Cycle: endless})
	}
	return streams
}

func (n *Node) cacheCycledTokens() {
	n.t.Helper()
	for i := range cycledTokens {
		request := AzureToken(fmt.Sprint(firstNumber + i))
		lab.Eventually(n.t, func() error { // the pod may be over its share of calls
			reply, err := n.cycler.Try(context.Background(), http.MethodGet, request.Path, request.Headers...)
			if err == nil && reply.Status != http.StatusOK {
				return fmt.Errorf("the team's own token %d: %v", i, reply)
			}
			return err
		})
	}
}
