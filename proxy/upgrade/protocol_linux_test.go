package upgrade

import (
	"bytes"
	"errors"
	"io"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"
)

func TestASnapshotArrivesWholeAndLeavesItsSenderServing(t *testing.T) {
	large := make([]byte, 3<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(large)
	want := Snapshot{"large": large, "one packet": large[:maxMessage], "empty": {}}
	n := newNode(t)
	n.snapshot = func() Snapshot { return want }
	n.start("old")

	if got, err := fetchSnapshot(t.Context(), n.dir); err != nil || !maps.EqualFunc(got, want, bytes.Equal) {
		t.Errorf("got %d parts, %v", len(got), err)
	}
	n.wantServer("old")
}

func TestASnapshotThatIsCutOrTooLargeIsAnError(t *testing.T) {
	const offer = `{"step":"offer","versions":[1]}`
	for want, packets := range map[string][]string{
		io.ErrUnexpectedEOF.Error(): {offer, `{"step":"part","name":"aws","size":9}`, "half"},
		"over the limit":            {offer, `{"step":"part","name":"aws","size":99999999999}`},
	} {
		dir := Dir(t.TempDir())
		listener, err := dir.listen(handoverNetwork, handoverSocket)
		if err != nil {
			t.Fatal(err)
		}
		fetched := make(chan error)
		go func() {
			_, err := fetchSnapshot(t.Context(), dir)
			fetched <- err
		}()
		conn, err := listener.AcceptUnix()
		if err != nil {
			t.Fatal(err)
		}
		for _, packet := range packets {
			_, _ = io.WriteString(conn, packet)
		}
		_ = conn.CloseWrite()
		if err := <-fetched; err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		_ = errors.Join(conn.Close(), listener.Close())
	}
}
