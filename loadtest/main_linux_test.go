package loadtest

import (
	"os"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// TestMain lets this binary stand in for imds-lab, which saves linking another.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && !strings.HasPrefix(os.Args[1], "-test.") {
		os.Exit(Execute())
	}
	os.Exit(lab.Main(m))
}

// imdsLab returns an imds-lab command. The machine that it runs on is a lab's node.
func imdsLab(t *testing.T, args ...string) *lab.Cmd { return lab.New(t).Node.Self(args...) }

// expectRun fails the test unless the command has that exit code and prints all the parts.
func expectRun(t *testing.T, cmd *lab.Cmd, code int, parts ...string) {
	t.Helper()
	out, err := cmd.CombinedOutput()
	if strings.Contains(string(out), "cannot make its namespaces") {
		lab.SkipOutsideCI(t, string(out))
	}
	if cmd.ProcessState.ExitCode() != code {
		t.Fatalf("%v: %v, want exit code %d:\n%s", cmd.Args, err, code, out)
	}
	for _, part := range parts {
		if !strings.Contains(string(out), part) {
			t.Errorf("%v did not print %q:\n%s", cmd.Args, part, out)
		}
	}
}

func TestBadArgumentsAreRefusedWithTheChoices(t *testing.T) {
	t.Parallel()
	for args, want := range map[string]string{
		"demo gcp":            `invalid argument "gcp"`,
		"load speed":          "choose from wrk, exchange",
		"load --duration 1h":  "--duration is 1h0m0s: it must be from 10ms to 1m0s",
		"load -o yaml":        "choose text or json",
		"shell curl":          "put -- before a command",
		"shell --pod web":     "payments, reports, stranger",
		"shell -- no-such-sh": "not found",
	} {
		expectRun(t, imdsLab(t, strings.Fields(args)...), 1, want)
	}
}

func TestAMissingProxySaysHowToBuildIt(t *testing.T) {
	t.Parallel()
	cmd := imdsLab(t, "demo")
	cmd.Env = append(cmd.Env, lab.BinaryVariable+"=/nowhere/imds-proxy")
	expectRun(t, cmd, 1, "/nowhere/imds-proxy", "go build -o bin/ ./cmd/...")
}
