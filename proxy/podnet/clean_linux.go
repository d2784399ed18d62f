package podnet

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Mounted returns the paths of the namespaces in the folders, except the node's own.
func Mounted(dirs []string) (paths []string) {
	mounts, _ := findMounts(dirs) // a folder that cannot be listed has none
	for _, m := range mounts {
		paths = append(paths, m.paths[0])
	}
	slices.Sort(paths)
	return paths
}

// visitAll runs work inside every namespace. A failure in one does not stop the others.
func visitAll(dirs []string, work func(path string) error) error {
	mounts, err := findMounts(dirs)
	for _, m := range mounts {
		if failure := m.visit(func() error { return work(m.paths[0]) }); failure != nil && !errors.Is(failure, errUnmounted) {
			err = errors.Join(err, fmt.Errorf("%s: %w", m.paths[0], failure))
		}
	}
	return err
}

// ourTables lists the proxy's tables in the thread's namespace.
func ourTables(c *nftables.Conn) ([]*nftables.Table, error) {
	tables, err := c.ListTables()
	return slices.DeleteFunc(tables, func(t *nftables.Table) bool {
		isOurs := func(f family) bool { return t.Family == nftables.TableFamily(f.protocol) }
		return t.Name != tableName && t.Name != nestedTableName || !slices.ContainsFunc(families, isOurs)
	}), err
}

// Inspect returns the paths of the namespaces that have been entered. It needs no
// running proxy, and changes nothing.
func Inspect(dirs []string) (entered []string, _ error) {
	err := visitAll(dirs, func(path string) error {
		return withTables(func(c *nftables.Conn, _ uint32) error {
			tables, err := ourTables(c)
			if len(tables) > 0 {
				entered = append(entered, path)
			}
			return err
		})
	})
	slices.Sort(entered)
	return entered, err
}

// Unroute lets pods' new connections leave for the metadata address again. Connections
// that are already open still reach the proxy, until Clean.
func Unroute(dirs []string) error {
	return visitAll(dirs, func(string) error {
		for _, f := range families {
			// This rule keeps open connections routed. It matches on the source address, which a new
			// connection does not have yet.
			if err := netlink.RuleAdd(f.ruleForOpenConnections()); err != nil && !errors.Is(err, unix.EEXIST) && !ipv6IsOff(err) {
				return fmt.Errorf("add a routing rule: %w", err)
			}
			if err := deleteRule(f.rule()); err != nil {
				return err
			}
		}
		return nil
	})
}

func (f family) ruleForOpenConnections() *netlink.Rule {
	rule := f.rule()
	rule.Priority, rule.Src = rulePriority+1, netlink.NewIPNet(f.loopback.AsSlice())
	return rule
}

func deleteRule(rule *netlink.Rule) error {
	if err := netlink.RuleDel(rule); err != nil && !errors.Is(err, unix.ENOENT) && !ipv6IsOff(err) {
		return fmt.Errorf("delete a routing rule: %w", err)
	}
	return nil
}

// Clean removes the proxy's tables, routes and routing rules from every namespace. Stop the proxy
// first, since it would put them back.
func Clean(dirs []string) error {
	return visitAll(dirs, func(string) error {
		for _, f := range families {
			if err := errors.Join(deleteRule(f.rule()), deleteRule(f.ruleForOpenConnections())); err != nil {
				return err
			}
			if err := netlink.RouteDel(f.route()); err != nil && !errors.Is(err, unix.ESRCH) && !ipv6IsOff(err) {
				return fmt.Errorf("delete a route: %w", err)
			}
		}
		return withTables(func(c *nftables.Conn, _ uint32) error {
			tables, err := ourTables(c)
			for _, table := range tables {
				queueDelete(c, table)
			}
			return errors.Join(err, c.Flush())
		})
	})
}
