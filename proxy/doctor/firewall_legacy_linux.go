package doctor

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strings"
	"unsafe"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// legacyFamily is what differs between legacy iptables for IPv4 and for IPv6.
type legacyFamily struct {
	family nftables.TableFamily
	// tableList is the file that names the tables in use.
	tableList                 string
	socketDomain, socketLevel int
	// These locate the fields of struct ipt_entry or ip6t_entry. Both start with the
	// source and the destination address.
	addrSize, invertedAt, offsetsAt, entrySize int
}

var legacyFamilies = []legacyFamily{
	{nftables.TableFamilyIPv4, "/proc/net/ip_tables_names", unix.AF_INET, unix.SOL_IP, 4, 83, 88, 112},
	{nftables.TableFamilyIPv6, "/proc/net/ip6_tables_names", unix.AF_INET6, unix.SOL_IPV6, 16, 132, 140, 168},
}

// legacyInfo is struct ipt_getinfo.
type legacyInfo struct {
	Name       [32]byte
	ValidHooks uint32
	Start, End [len(builtinChains)]uint32
	Entries    uint32
	Size       uint32
}

// legacyTable is a table in the kernel's own layout: one entry after another, with jumps as offsets.
type legacyTable struct {
	legacyFamily
	blob []byte
	// chainAt maps the offset of each chain's first entry to the chain's name.
	chainAt map[int]string
}

// readLegacyTables reads only the tables in use, because asking for another table would create it.
func readLegacyTables(limit uint32) (tables []*table, unread []string) {
	for _, f := range legacyFamilies {
		names, _ := os.ReadFile(f.tableList) // absent where legacy iptables was never loaded
		for name := range strings.FieldsSeq(string(names)) {
			info, blob, err := f.fetch(name, limit)
			if t := f.parse(name, info, blob); err != nil {
				unread = append(unread, fmt.Sprintf("%s: %v", t, err))
			} else {
				tables = append(tables, t)
			}
		}
	}
	return tables, unread
}

// fetch uses a TCP socket where iptables uses a raw socket, and so needs no capability but NET_ADMIN.
func (f legacyFamily) fetch(name string, limit uint32) (info legacyInfo, blob []byte, err error) {
	// The socket options of linux/netfilter_ipv4/ip_tables.h, which IPv6 shares.
	const getInfo, getEntries = 64, 65
	fd, err := unix.Socket(f.socketDomain, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return info, nil, err
	}
	defer unix.Close(fd)
	copy(info.Name[:len(info.Name)-1], name)
	for range 3 {
		if err = getsockopt(fd, f.socketLevel, getInfo, unsafe.Pointer(&info), unsafe.Sizeof(info)); err != nil {
			break
		}
		if info.Size > limit {
			return info, nil, fmt.Errorf("its %d rules are too many to read", info.Entries)
		}
		// struct ipt_get_entries has the name and the size, and then the entries.
		const header = len(info.Name) + 8
		request := make([]byte, header+int(info.Size))
		copy(request, info.Name[:])
		binary.NativeEndian.PutUint32(request[len(info.Name):], info.Size)
		err = getsockopt(fd, f.socketLevel, getEntries, unsafe.Pointer(&request[0]), uintptr(len(request)))
		// EAGAIN means that the table was replaced between the two calls.
		if !errors.Is(err, unix.EAGAIN) {
			return info, request[header:], err
		}
	}
	return info, nil, err
}

// getsockopt is for the options that package unix has no function for.
func getsockopt(fd, level, option int, value unsafe.Pointer, size uintptr) error {
	length := uint32(size)
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(option), uintptr(value), uintptr(unsafe.Pointer(&length)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// parse finds where the table's chains start.
func (f legacyFamily) parse(name string, info legacyInfo, blob []byte) *table {
	l := &legacyTable{f, blob, map[int]string{}}
	t := &table{family: f.family, name: name, legacy: l}
	for number, chain := range builtinChains {
		if info.ValidHooks&(1<<number) != 0 {
			l.chainAt[int(info.Start[number])] = chain
			t.hooks = append(t.hooks, hook{chain, uint64(number), name == "nat"})
		}
	}
	// A user's chain follows an entry that holds the chain's name.
	for offset, entry := range l.entries {
		if entry.target.name == "ERROR" {
			l.chainAt[offset+entry.size] = unix.ByteSliceToString(entry.target.info)
		}
	}
	return t
}

// rules also returns the entries that end the chain, such as its policy. They
// come last, and neither jump nor redirect, so no check takes notice of them.
func (l *legacyTable) rules(chain string) (rules []rule) {
	const invertDestination = 0x10
	var current string
	for offset, entry := range l.entries {
		if current = cmp.Or(l.chainAt[offset], current); current != chain {
			continue
		}
		destination := entry.head[l.addrSize:][:l.addrSize]
		r := rule{matchesMetadata: isMetadataAddr(destination) && entry.head[l.invertedAt]&invertDestination == 0}
		for match, rest := cutExtension(entry.matches); match != nil; match, rest = cutExtension(rest) {
			r.addExtension(match.name, match.info)
		}
		r.addExtension(entry.target.name, entry.target.info)
		// The standard target has no name, and holds a verdict or the offset of a chain.
		if entry.target.name == "" && len(entry.target.info) >= 4 {
			r.jumpsTo = l.chainAt[int(int32(binary.NativeEndian.Uint32(entry.target.info)))]
		}
		rules = append(rules, r)
	}
	return rules
}

type legacyEntry struct {
	head, matches []byte
	target        *extension
	size          int
}

// entries yields each entry with its offset, up to the first entry that is malformed.
func (l *legacyTable) entries(yield func(offset int, entry legacyEntry) bool) {
	for offset := 0; offset+l.entrySize <= len(l.blob); {
		data := l.blob[offset:]
		targetAt := int(binary.NativeEndian.Uint16(data[l.offsetsAt:]))
		size := int(binary.NativeEndian.Uint16(data[l.offsetsAt+2:]))
		if targetAt < l.entrySize || size < targetAt || size > len(data) {
			return
		}
		target, _ := cutExtension(data[targetAt:size])
		if target == nil || !yield(offset, legacyEntry{data[:l.entrySize], data[l.entrySize:targetAt], target, size}) {
			return
		}
		offset += size
	}
}

// An extension is a struct xt_entry_match or xt_entry_target.
type extension struct {
	name string
	info []byte
}

// cutExtension returns nil if data does not start with a whole extension.
func cutExtension(data []byte) (first *extension, rest []byte) {
	const header = 32
	if len(data) < header {
		return nil, nil
	}
	size := int(binary.NativeEndian.Uint16(data))
	if size < header || size > len(data) {
		return nil, nil
	}
	return &extension{unix.ByteSliceToString(data[2 : header-1]), data[header:size]}, data[size:]
}
