package ruleset

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strings"
	"unsafe"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// The socket options of linux/netfilter_ipv4/ip_tables.h, which IPv6 shares.
const (
	getInfo    = 64
	getEntries = 65

	nameSize = 32
)

// legacyInfo is struct ipt_getinfo.
type legacyInfo struct {
	Name       [nameSize]byte
	ValidHooks uint32
	Start, End [5]uint32
	Entries    uint32
	Size       uint32
}

// legacyTable is the kernel's own layout of a table: rules one after another,
// with jumps as offsets.
type legacyTable struct {
	layout entryLayout
	blob   []byte
	// starts holds the offset of each chain's first rule, and names is its inverse.
	starts map[string]int
	names  map[int]string
	// policies holds the offset of each built-in chain's last entry.
	policies map[int]bool
}

// legacyTables reads only the tables in use: asking for another would create it.
func legacyTables(limit uint32) (tables []*Table, unread []string) {
	for _, f := range []struct {
		family        nftables.TableFamily
		list          string
		domain, level int
	}{
		{nftables.TableFamilyIPv4, "/proc/net/ip_tables_names", unix.AF_INET, unix.SOL_IP},
		{nftables.TableFamilyIPv6, "/proc/net/ip6_tables_names", unix.AF_INET6, unix.SOL_IPV6},
	} {
		names, _ := os.ReadFile(f.list) // absent where legacy iptables was never loaded
		for name := range strings.FieldsSeq(string(names)) {
			info, blob, err := fetchLegacy(f.domain, f.level, name, limit)
			if err != nil {
				unread = append(unread, fmt.Sprintf("%s: %v", &Table{Family: f.family, Name: name, legacy: &legacyTable{}}, err))
				continue
			}
			tables = append(tables, parseLegacy(f.family, name, info, blob))
		}
	}
	return tables, unread
}

// fetchLegacy uses a TCP socket where iptables uses a raw one, and so needs no
// capability but NET_ADMIN.
func fetchLegacy(domain, level int, name string, limit uint32) (info legacyInfo, blob []byte, err error) {
	fd, err := unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return info, nil, err
	}
	defer unix.Close(fd)
	get := func(option int, size int, fill func([]byte)) ([]byte, error) {
		buffer := make([]byte, size)
		copy(buffer[:nameSize-1], name)
		fill(buffer[nameSize:])
		length := uint32(size)
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(option),
			uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&length)), 0)
		if errno != 0 {
			return nil, errno
		}
		return buffer, nil
	}
	for range 3 {
		var raw []byte
		if raw, err = get(getInfo, binary.Size(info), func([]byte) {}); err != nil {
			break
		}
		if _, err = binary.Decode(raw, binary.NativeEndian, &info); err != nil {
			break
		}
		if info.Size > limit {
			return info, nil, fmt.Errorf("its %d rules are too many to read", info.Entries)
		}
		const header = nameSize + 8
		raw, err = get(getEntries, header+int(info.Size), func(size []byte) { binary.NativeEndian.PutUint32(size, info.Size) })
		if err == nil {
			return info, raw[header:], nil
		}
		// EAGAIN says that the table was replaced in between.
		if !errors.Is(err, unix.EAGAIN) {
			break
		}
	}
	return info, nil, err
}

func parseLegacy(family nftables.TableFamily, name string, info legacyInfo, blob []byte) *Table {
	l := &legacyTable{layout: layoutOf(family), blob: blob, starts: map[string]int{}, names: map[int]string{}, policies: map[int]bool{}}
	t := &Table{Family: family, Name: name, legacy: l}
	for number, chain := range builtinChains() {
		_, ok := l.entryAt(int(info.End[number]))
		if info.ValidHooks&(1<<number) == 0 || !ok {
			continue
		}
		l.starts[chain], l.policies[int(info.End[number])] = int(info.Start[number]), true
		t.Hooks = append(t.Hooks, Hook{chain, nftables.ChainHook(number), name == "nat"})
	}
	// A user's chain starts with an entry that holds its name.
	for offset := 0; ; {
		e, ok := l.entryAt(offset)
		if !ok {
			return t
		}
		offset += e.size
		if e.target.Name == "ERROR" {
			chain := cString(e.target.Info)
			l.starts[chain], l.names[offset] = offset, chain
		}
	}
}

func (l *legacyTable) rules(chain string, visit func(Rule)) {
	offset, ok := l.starts[chain]
	for number := uint64(1); ok && !l.policies[offset]; number++ {
		e, valid := l.entryAt(offset)
		// The entry before the next chain's name is this chain's implicit return.
		next, hasNext := l.entryAt(offset + e.size)
		if !valid || !hasNext || e.target.Name == "ERROR" || next.target.Name == "ERROR" {
			return
		}
		visit(Rule{Chain: chain, Handle: number, Exprs: l.translate(e)})
		offset += e.size
	}
}

func cString(b []byte) string {
	s, _, _ := bytes.Cut(b, []byte{0})
	return string(s)
}
