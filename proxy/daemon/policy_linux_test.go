package daemon

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"gotest.tools/v3/poll"
)

// Finding the warnings of a large policy takes seconds.
func TestWarningsHoldUpNoStartAndAreLoggedAFewForEachFile(t *testing.T) {
	text := "version: 1\nrules:\n"
	for i := range 2 * maxWarningsLogged {
		text += fmt.Sprintf("- {name: r%d, match: {cidrs: [192.0.2.%[1]d]}, aws: {via: node}}\n", i)
	}
	file := filepath.Join(t.TempDir(), "policy.yaml")
	must(t, os.WriteFile(file, []byte(text), 0o600))
	core, logs := observer.New(zap.WarnLevel)
	warnings := func() []observer.LoggedEntry { return logs.FilterMessage("policy warning").All() }
	d, err := New(Config{PolicyFile: file, Logger: zap.New(core)})
	must(t, err)
	must(t, d.assemble())
	if status := d.policy.status(); len(warnings()) > 0 || status.Rules != 2*maxWarningsLogged || status.Source != file {
		t.Errorf("after %d warnings, the policy is %+v", len(warnings()), status)
	}

	stop := inBackground(d.watchPolicy)
	poll.WaitOn(t, func(poll.LogT) poll.Result {
		if len(warnings()) == 0 {
			return poll.Continue("no warning is logged")
		}
		return poll.Success()
	})
	stop()
	if got := warnings(); len(got) != maxWarningsLogged+1 || !strings.Contains(fmt.Sprint(got[maxWarningsLogged].ContextMap()), "has more warnings") {
		t.Errorf("got %v", got)
	}
}
