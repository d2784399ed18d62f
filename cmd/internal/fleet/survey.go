package fleet

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Coverage says which nodes a report is about, and which it lacks.
type Coverage struct {
	Nodes    int `json:"nodes"`
	Answered int `json:"answered"`
	// Silent nodes have a proxy that gave no answer.
	Silent       []Group `json:"silent"`
	WithoutProxy []Group `json:"withoutProxy"`
}

// Err is not nil if a proxy's answer is missing.
func (c *Coverage) Err() error {
	if silent := countNodes(c.Silent); silent > 0 {
		return fmt.Errorf("incomplete: no answer from %s", report.Count(silent, "node"))
	}
	return nil
}

func (c *Coverage) printCoverage(p *report.Page) {
	p.Row("Nodes", fmt.Sprintf("%d: %d answered, %d did not, %d without a proxy", c.Nodes, c.Answered, countNodes(c.Silent), countNodes(c.WithoutProxy)))
	p.Section("NO ANSWER", groupLines(c.Silent))
	p.Section("No proxy", groupLines(c.WithoutProxy))
}

// answer is what one node said.
type answer[T any] struct {
	node  *node
	value *T
}

// survey puts a question to every proxy, and returns the answers in the nodes' order.
func survey[T any](ctx context.Context, f *Fleet, question func(*node) (*T, error)) ([]answer[T], Coverage, error) {
	values, errs := make([]*T, len(f.nodes)), make([]error, len(f.nodes))
	f.each(ctx, "asked", f.nodes, func(i int, n *node) {
		if n.proxy != nil {
			values[i], errs[i] = question(n)
		}
	})
	if err := context.Cause(ctx); err != nil {
		return nil, Coverage{}, err
	}
	var answers []answer[T]
	var silent, without folder[string]
	for i, n := range f.nodes {
		switch {
		case n.proxy == nil:
			foldText(&without, n, cmp.Or(n.Unfit(), "no proxy's pod is on it, so nothing keeps its pods from the node's identity"))
		case errs[i] != nil:
			foldText(&silent, n, errs[i].Error())
		default:
			answers = append(answers, answer[T]{n, values[i]})
		}
	}
	return answers, Coverage{Nodes: len(f.nodes), Answered: len(answers), Silent: groups(&silent), WithoutProxy: groups(&without)}, nil
}

// each visits a bounded number of nodes at once, until ctx ends.
func (f *Fleet) each(ctx context.Context, verb string, nodes []*node, visit func(int, *node)) {
	var workers errgroup.Group
	workers.SetLimit(f.cfg.Parallel)
	var done atomic.Int64
	for i, n := range nodes {
		workers.Go(func() error {
			if ctx.Err() == nil {
				visit(i, n)
				f.cfg.Progress(fmt.Sprintf("%s %d of %s", verb, done.Add(1), report.Count(len(nodes), "node")))
			}
			return nil
		})
	}
	_ = workers.Wait() // no worker fails
}
