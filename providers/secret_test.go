package providers

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
)

func TestNoFormatPrintsTheSecret(t *testing.T) {
	holder := struct {
		Exported   Secret
		unexported Secret
	}{NewSecret("hunter2"), NewSecret("hunter2")}
	encoded, err := json.Marshal(holder)
	if err != nil {
		t.Fatal(err)
	}
	printed := fmt.Sprintf("%v %+v %#v %s %q %s", holder, holder, holder, holder.Exported, holder.Exported, encoded)
	if strings.Contains(printed, "hunter2") {
		t.Errorf("printed the secret: %s", printed)
	}
	if got := holder.unexported.Reveal(); got != "hunter2" {
		t.Errorf("Reveal() = %q", got)
	}
}
