package upgrade

import (
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"time"
)

const (
	// maxSnapshot is far above a full cache, and below the chart's memory limit.
	maxSnapshot = 64 << 20
	// snapshotTimeout keeps a frozen process from holding up its replacement.
	snapshotTimeout = 5 * time.Second
)

// Fetch asks the active process for its snapshot. That process goes on serving.
func Fetch(ctx context.Context, dir Dir) (Snapshot, error) {
	ctx, cancel := context.WithTimeout(ctx, snapshotTimeout)
	defer cancel()
	conn, err := dir.Dial(ctx, network, HandoverSocket)
	if err != nil {
		return nil, err
	}
	active := &peer{conn.(*net.UnixConn)}
	defer active.close()
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()

	offer, err := active.expect(stepOffer)
	if err != nil {
		return nil, err
	}
	offer.closeFiles()
	if !offer.Snapshot {
		return nil, nil // it serves no pod, and so knows nothing
	}
	if err := active.send(message{Step: stepSnapshot}); err != nil {
		return nil, err
	}
	return active.receiveSnapshot()
}

func (p *peer) sendSnapshot(snapshot Snapshot) error {
	for name, data := range snapshot {
		if err := p.send(message{Step: stepPart, Name: name, Size: len(data)}); err != nil {
			return err
		}
		for packet := range slices.Chunk(data, maxMessage) {
			if _, err := p.conn.Write(packet); err != nil {
				return err
			}
		}
	}
	return p.send(message{Step: stepEnd})
}

func (p *peer) receiveSnapshot() (Snapshot, error) {
	snapshot := Snapshot{}
	for room := maxSnapshot; ; {
		part, err := p.expect(stepPart, stepEnd)
		switch {
		case err != nil:
			return nil, err
		case part.Step == stepEnd:
			return snapshot, nil
		case part.Size < 0 || part.Size > room:
			return nil, fmt.Errorf("the snapshot is over the limit of %d MiB", maxSnapshot>>20)
		}
		room -= part.Size
		snapshot[part.Name] = make([]byte, part.Size)
		if _, err := io.ReadFull(p.conn, snapshot[part.Name]); err != nil {
			return nil, err
		}
	}
}
