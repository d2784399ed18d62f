package loadtest

import (
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

func TestTheDemoTellsEveryStoryWithoutRoot(t *testing.T) {
	t.Parallel()
	expectRun(t, imdsLab(t, "demo").Unprivileged(), 0,
		"no reply in 1s", emulator.AWSVPCID, "role/payments", "role/reports", "has no identity", "allowPaths: [user-data]", "2 to STS",
		"the node's own identity", "a token of "+lab.ClientID("reports"), "2 to its token endpoint", "firewall drops everything",
		"Google: a token of "+emulator.GoogleEmail("payments")+"\n\nThat was the real")
}

func TestTheDemoFailsWhenTheProxyDoesNotDoAsNarrated(t *testing.T) {
	t.Parallel()
	host := lab.New(t)
	for _, cloud := range []string{"aws", "azure"} {
		// This proxy is real, but its policy gives the second pod the first one's identity.
		pod := lab.New(t).AddPod("payments")
		rule := strings.Replace(pod.Rule("aws: {role: payments}", "azure: [{clientId: "+lab.ClientID("payments")+"}]"), "/32", "/31", 1)
		wrapper := "#!/bin/sh\ncat > $TMPDIR/wrong.yaml <<END\n" + lab.Policy(rule) + "END\n" +
			`exec /proc/self/fd/9 "$@" --policy=$TMPDIR/wrong.yaml` + "\n"
		// The demo's lab cannot see this one's files, so the real binary comes as an open file.
		cmd := host.Node.Command("sh", "-c", `exec "$0" demo `+cloud+" 9<"+lab.ProxyPath, host.Node.Self().Path)
		cmd.Env = append(cmd.Env, lab.BinaryVariable+"="+host.WriteFile("wrapper", wrapper))
		expectRun(t, cmd, 1, "the demo went wrong", `, want "`)
	}
}

func TestTheShellRunsInThePodThatWasNamed(t *testing.T) {
	t.Parallel()
	cmd := imdsLab(t, "shell", "azure", "--pod", "reports")
	cmd.Stdin = strings.NewReader(`grep -c 10.1.0.3 /proc/self/net/fib_trie && imds-proxy explain 10.1.0.3 && grep -c ready "$LOG" && exit 7`)
	expectRun(t, cmd, 7, "You are in the pod reports", "curl -H Metadata:true", lab.ClientID("reports"))
}

func TestTheShellOpensAPodWithThreeCloudsOnANodeInNone(t *testing.T) {
	t.Parallel()
	cmd := imdsLab(t, "shell", "none")
	cmd.Stdin = strings.NewReader("imds-proxy explain payments/payments")
	expectRun(t, cmd, 0, "a node in no cloud", "role/payments in aws", lab.ClientID("payments")+" in azure", emulator.GoogleEmail("payments")+" in gcp")
}

func TestTheShellCanLeaveTheProxyOut(t *testing.T) {
	t.Parallel()
	expectRun(t, imdsLab(t, "shell", "--", "imds-proxy", "ready"), 0)
	expectRun(t, imdsLab(t, "shell", "--no-proxy", "--", "imds-proxy", "ready"), 1)
}
