package policy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func writeRules(t testing.TB, path string, n int) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(manyRules(n)), 0o644))
}

type loadResult struct {
	policy *Policy
	err    error
}

type watched struct {
	t     *testing.T
	loads chan loadResult
}

func watch(t *testing.T, path string) watched {
	w := watched{t, make(chan loadResult, 100)}
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		WatchFile(ctx, path, nil, func(p *Policy, err error) { w.loads <- loadResult{p, err} })
	}()
	t.Cleanup(func() {
		cancel()
		<-done
	})
	return w
}

func (w watched) next() loadResult {
	w.t.Helper()
	select {
	case result := <-w.loads:
		return result
	case <-time.After(30 * time.Second):
		w.t.Fatal("the change was not seen")
		return loadResult{}
	}
}

// wantRules passes over reports of a file that is missing or open, which a slow
// machine may catch between two steps of a change.
func (w watched) wantRules(n int) {
	w.t.Helper()
	result := w.next()
	for errors.Is(result.err, fs.ErrNotExist) || errors.Is(result.err, errBeingWritten) {
		result = w.next()
	}
	must(w.t, result.err)
	if result.policy.Len() != n {
		w.t.Fatalf("loaded %d rules, want %d", result.policy.Len(), n)
	}
}

func TestThePolicyIsReloadedHoweverItIsSaved(t *testing.T) {
	t.Parallel()
	for name, save := range map[string]func(t *testing.T, path string, n int){
		"written in place": func(t *testing.T, path string, n int) { writeRules(t, path, n) },
		"replaced by a rename": func(t *testing.T, path string, n int) {
			writeRules(t, path+".new", n)
			must(t, os.Rename(path+".new", path))
		},
		"removed and made again": func(t *testing.T, path string, n int) {
			must(t, os.RemoveAll(filepath.Dir(path)))
			writeRules(t, path, n)
		},
		"copied in place with its size and time kept": func(t *testing.T, path string, n int) {
			must(t, os.WriteFile(path, fmt.Appendf(nil, "%-1000s", manyRules(n)), 0o644))
			must(t, os.Chtimes(path, time.Time{}, time.Unix(1, 0)))
		},
		"written through another name, as under a bind mount": func(t *testing.T, path string, n int) {
			other := filepath.Join(t.TempDir(), "other")
			must(t, os.Link(path, other))
			writeRules(t, other, n)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			path := filepath.Join(t.TempDir(), "etc", "policy.yaml")
			writeRules(t, path, 1)
			w := watch(t, path)
			w.wantRules(1)
			for n := 2; n <= 4; n++ {
				save(t, path, n)
				w.wantRules(n)
			}
		})
	}
}

func TestAMountedConfigMapIsReloaded(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	publish := func(version string, n int) {
		writeRules(t, filepath.Join(dir, version, "policy.yaml"), n)
		must(t, os.Symlink(version, filepath.Join(dir, "..data_tmp")))
		must(t, os.Rename(filepath.Join(dir, "..data_tmp"), filepath.Join(dir, "..data")))
	}
	publish("..1", 1)
	must(t, os.Symlink("..data/policy.yaml", filepath.Join(dir, "policy.yaml")))
	w := watch(t, filepath.Join(dir, "policy.yaml"))
	w.wantRules(1)
	publish("..2", 2)
	w.wantRules(2)
	publish("..3", 3)
	w.wantRules(3)
}

func TestABadOrMissingFileIsReportedAndTheWatchGoesOn(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "policy.yaml")
	w := watch(t, path)
	if result := w.next(); !errors.Is(result.err, fs.ErrNotExist) {
		t.Fatalf("got %+v", result)
	}
	must(t, os.WriteFile(path, nil, 0o644))
	if result := w.next(); !errors.As(result.err, &Problems{}) {
		t.Fatalf("got %+v", result)
	}
	writeRules(t, path, 1)
	w.wantRules(1)
}

func TestAFileStillOpenForWritingIsNotLoaded(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "policy.yaml")
	writer, err := os.Create(path)
	must(t, err)
	_, err = writer.WriteString(manyRules(1)) // valid so far
	must(t, err)

	w := watch(t, path)
	if _, err := Load(path); !errors.Is(err, errBeingWritten) {
		t.Errorf("Load: %v", err)
	}
	if result := w.next(); !errors.Is(result.err, errBeingWritten) {
		t.Errorf("WatchFile: %+v", result)
	}

	_, err = writer.WriteString("- {name: last, deny: true}\n")
	must(t, errors.Join(err, writer.Close()))
	w.wantRules(2)
}

func TestAFileCountsAsCompleteOnceItHasStayedUnchanged(t *testing.T) {
	for _, c := range []struct {
		name         string
		age          time.Duration
		locked, want bool
	}{
		{"closed a moment ago, as between two appends", saveDelay / 2, true, false},
		{"closed", 2 * saveDelay, true, true},
		{"perhaps still open", quietDelay / 2, false, false},
		{"changed during the read", -time.Millisecond, false, false},
		{"quiet", quietDelay, false, true},
		{"stamped by a clock that is ahead", -time.Hour, false, true},
	} {
		now := time.Now()
		if got := isStable(now.Add(-c.age), now, c.locked); got != c.want {
			t.Errorf("%s: got %t", c.name, got)
		}
	}
}

func TestAnEndlessFileStopsAtTheLimit(t *testing.T) {
	if _, err := Load("/dev/zero"); !errors.As(err, &Problems{}) {
		t.Error(err)
	}
}

func TestAnIncludedFileIsReloaded(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	put := func(name, text string) {
		must(t, os.WriteFile(filepath.Join(dir, "new"), []byte(text), 0o644))
		must(t, os.Rename(filepath.Join(dir, "new"), filepath.Join(dir, name)))
	}
	put("policy.yaml", manyRules(1))
	w := watch(t, filepath.Join(dir, "policy.yaml"))
	w.wantRules(1)
	put("policy.yaml", file("include: team.yaml, namespaces: '*', mayClaim: {aws: '*'}"))
	if result := w.next(); result.err != nil || !strings.Contains(result.policy.Broken().Error(), "team.yaml:1: the file cannot be read: no such file") {
		t.Fatalf("got %+v", result)
	}
	for n := 2; n <= 3; n++ {
		put("team.yaml", manyRules(n))
		w.wantRules(n)
	}
	must(t, os.Remove(filepath.Join(dir, "team.yaml")))
	w.wantRules(0)
}

func TestAnIncludedFileHeldOpenBreaksNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		main := filepath.Join(dir, "policy.yaml")
		must(t, os.WriteFile(main, []byte(file("include: held, namespaces: a, mayClaim: {}", "include: saved, namespaces: b, mayClaim: {}")), 0o644))
		held, err := os.Create(filepath.Join(dir, "held"))
		must(t, err)
		defer held.Close()
		saved, err := os.Create(filepath.Join(dir, "saved"))
		must(t, err)
		go func() {
			time.Sleep(writerTimeout / 2)
			_, _ = saved.WriteString("version: 1")
			_ = saved.Close()
		}()
		p, err := Load(main)
		must(t, err)
		if broken := p.Broken(); len(broken) != 1 || filepath.Base(broken[0].File) != "held" {
			t.Error(broken)
		}
		time.Sleep(writerTimeout)
	})
}

func TestFilesHeldOpenShareOneWaitAtTheStartAndDelayNoReload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := &folder{main: filepath.Join(t.TempDir(), "policy.yaml")}
		must(t, os.WriteFile(f.main, []byte(file(numbered(4, "include: t#, namespaces: '*', mayClaim: {aws: '*'}")...)), 0o644))
		hold := func(name string) {
			held, err := os.Create(f.path(name))
			must(t, err)
			t.Cleanup(func() { _ = held.Close() })
		}
		want := func(rules, broken int, wait time.Duration) {
			t.Helper()
			start, changed := time.Now(), f.changed()
			p, err := f.load(t.Context())
			must(t, err)
			if waited := time.Since(start); !changed || p.Len() != rules || len(p.Broken()) != broken || waited > wait {
				t.Fatalf("changed is %t; after %v there are %d rules and the problems %v", changed, waited, p.Len(), p.Broken())
			}
		}
		hold("t0")
		hold("t1")
		writeRules(t, f.path("t2"), 1)
		writeRules(t, f.path("t3"), 10)
		want(11, 2, writerTimeout+saveDelay)

		hold("t2")
		writeRules(t, f.path("t3"), 20)
		want(21, 2, 0)
		time.Sleep(writerTimeout)
		want(20, 3, 0)
	})
}

func TestAnIncludedFileIsARegularFileInTheFolder(t *testing.T) {
	outside := filepath.Join(t.TempDir(), "outside.yaml")
	writeRules(t, outside, 1)
	for want, create := range map[string]func(path string) error{
		"":                   func(path string) error { return os.Symlink("..data/team.yaml", path) },
		"escapes":            func(path string) error { return os.Symlink(outside, path) },
		"not a regular file": func(path string) error { return syscall.Mkfifo(path, 0o644) },
	} {
		dir := t.TempDir()
		writeRules(t, filepath.Join(dir, "..data", "team.yaml"), 1)
		must(t, os.WriteFile(filepath.Join(dir, "policy.yaml"), []byte(file("include: team.yaml, namespaces: '*', mayClaim: {aws: '*'}")), 0o644))
		must(t, create(filepath.Join(dir, "team.yaml")))
		p, err := Load(filepath.Join(dir, "policy.yaml"))
		must(t, err)
		if got := p.Broken().Error(); !strings.Contains(got, want) || (p.Len() == 1) != (want == "") {
			t.Errorf("want %q, got %d rules and %q", want, p.Len(), got)
		}
	}
}

func TestEachOfAThousandIncludedFilesIsPolled(t *testing.T) {
	t.Parallel()
	f := manyIncludes(t)
	last := f.path(fmt.Sprint("team", maxIncludes-1))
	if f.changed() {
		t.Fatal("an untouched folder has changed")
	}
	writeRules(t, last, 2)
	if !f.changed() {
		t.Error("a write in place was not seen at the next poll")
	}
}

// manyIncludes returns a loaded folder with as many included files as a policy may have.
func manyIncludes(t testing.TB) *folder {
	f := &folder{main: filepath.Join(t.TempDir(), "policy.yaml")}
	var includes []string
	for i := range maxIncludes {
		includes = append(includes, fmt.Sprintf("include: team%d, namespaces: team%[1]d, mayClaim: {}", i))
		writeRules(t, f.path(fmt.Sprint("team", i)), 1)
	}
	must(t, os.WriteFile(f.main, []byte(file(includes...)), 0o644))
	_, err := f.load(t.Context())
	must(t, err)
	return f
}

func BenchmarkAnIdlePollOfAThousandIncludedFiles(b *testing.B) {
	f := manyIncludes(b)
	for b.Loop() {
		f.changed()
	}
}
