package upgrade

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func modeOf(t *testing.T, path string) os.FileMode {
	t.Helper()
	info, err := os.Stat(path)
	must(t, err)
	return info.Mode().Perm()
}

func TestAVersion1KeyFileOpens(t *testing.T) {
	key, created, err := Dir("testdata/v1").TokenKey()
	if err != nil || created || len(key) != 32 || key[1] != 1 || key[31] != 31 {
		t.Errorf("got %x, %v, %v", key, created, err)
	}
}

func TestProcessesThatStartTogetherAgreeOnOneKey(t *testing.T) {
	dir := Dir(t.TempDir())
	keys, made := make([][]byte, 16), make([]bool, 16)
	var starts sync.WaitGroup
	for i := range keys {
		starts.Go(func() {
			var err error
			if keys[i], made[i], err = dir.TokenKey(); err != nil {
				t.Error(err)
			}
		})
	}
	starts.Wait()
	makers := 0
	for i, key := range keys {
		if !bytes.Equal(key, keys[0]) {
			t.Fatal("two keys")
		}
		if made[i] {
			makers++
		}
	}
	if files, _ := os.ReadDir(string(dir)); makers != 1 || len(files) != 1 || modeOf(t, dir.Path(keyFile)) != 0o600 {
		t.Errorf("%d made the key; the directory holds %v", makers, files)
	}
}

func TestAnUnreadableKeyIsReportedAndKept(t *testing.T) {
	for _, text := range []string{"", keyHeader + "00ff\n", "imds-proxy token key v2\n" + strings.Repeat("0", 64)} {
		dir := Dir(t.TempDir())
		must(t, os.WriteFile(dir.Path(keyFile), []byte(text), 0o600))
		_, _, err := dir.TokenKey()
		if after, _ := os.ReadFile(dir.Path(keyFile)); err == nil || !strings.Contains(err.Error(), "remove it") || string(after) != text {
			t.Errorf("%q: %v, and the file holds %q", text, err, after)
		}
	}
}

func TestOnlyADirectoryOfOurOwnIsClosedToOthers(t *testing.T) {
	for name, tc := range map[string]struct {
		mode, want os.FileMode
		holds      string
		refused    bool
	}{
		"a hostPath":       {mode: 0o755, holds: keyFile, want: 0o700},
		"one such as /run": {mode: 0o755, holds: "other", want: 0o755},
		"one such as /tmp": {mode: 0o777, holds: "other", want: 0o777, refused: true},
	} {
		dir := Dir(t.TempDir())
		must(t, os.WriteFile(dir.Path(tc.holds), nil, 0o600))
		must(t, os.Chmod(string(dir), tc.mode))
		if err := dir.Prepare(); (err != nil) != tc.refused || modeOf(t, string(dir)) != tc.want {
			t.Errorf("%s: %v, mode %v", name, err, modeOf(t, string(dir)))
		}
	}
}

func TestSocketsAreTheOwnersAloneHoweverLongThePath(t *testing.T) {
	dir := Dir(filepath.Join(t.TempDir(), strings.Repeat("long", 40)))
	must(t, dir.Prepare())
	listener, err := dir.listen("unix", ControlSocket)
	must(t, err)
	defer listener.Close()
	conn, err := dir.Dial(t.Context(), "unix", ControlSocket)
	must(t, err)
	defer conn.Close()
	if mode := modeOf(t, dir.Path(ControlSocket)); mode != 0o600 {
		t.Errorf("mode %v", mode)
	}
}
