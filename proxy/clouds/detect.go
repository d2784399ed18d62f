package clouds

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

const probeTimeout = 2 * time.Second

// sign is a text in one file of the firmware's tables.
type sign struct{ file, text string }

var firmware = os.DirFS("/sys/class/dmi/id")

// Detect picks the machine's cloud from the candidates: by DMI, or else by asking
// the upstream. A sole candidate is taken on trust.
func Detect(ctx context.Context, candidates []providers.Cloud, upstream *url.URL) (providers.Cloud, error) {
	return detect(ctx, candidates, upstream, firmware)
}

func detect(ctx context.Context, candidates []providers.Cloud, upstream *url.URL, dmi fs.FS) (providers.Cloud, error) {
	for _, candidate := range candidates {
		if len(candidates) == 1 || (isOwnService(upstream) && Named(candidate.Name).owns(dmi)) {
			return candidate, nil
		}
	}
	var silence error
	for _, candidate := range candidates {
		ctx, cancel := context.WithTimeout(ctx, probeTimeout)
		found, err := candidate.Probe(ctx, upstream)
		cancel()
		if found {
			return candidate, nil
		}
		if err != nil {
			silence = err
		}
	}
	if silence == nil {
		silence = errors.New("it answers as neither AWS nor Azure")
	}
	return providers.Cloud{}, fmt.Errorf("asking the metadata service at %s: %w; check --upstream, or set --provider, to none on a node that is in neither", upstream, silence)
}

// isOwnService reports whether the upstream is the machine's own metadata
// service. The firmware says nothing of any other, such as an emulator.
func isOwnService(upstream *url.URL) bool {
	addr, err := netip.ParseAddr(upstream.Hostname())
	return err == nil && (addr.IsLinkLocalUnicast() || addr == netip.MustParseAddr("fd00:ec2::254"))
}

func (c Cloud) owns(dmi fs.FS) bool {
	return slices.ContainsFunc(c.signs, func(s sign) bool {
		text, _ := fs.ReadFile(dmi, s.file) // a machine need not have DMI
		return strings.Contains(strings.ToLower(string(text)), s.text)
	})
}

// CheckMachine refuses a machine of a cloud that can only be federated. Its pods
// and agents need a metadata service that the proxy would take from them. The
// upstream is nil where there is none.
func CheckMachine(upstream *url.URL) error { return checkMachine(upstream, firmware) }

func checkMachine(upstream *url.URL, dmi fs.FS) error {
	for _, c := range All() {
		if c.FederatedOnly != "" && (upstream == nil || isOwnService(upstream)) && c.owns(dmi) {
			return fmt.Errorf("this machine is on %s, where imds-proxy cannot run: it serves %s only by --federate, on other nodes; use that cloud's own pod identity here",
				c.FederatedOnly, c.Name)
		}
	}
	return nil
}
