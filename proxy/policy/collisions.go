package policy

import (
	"slices"
	"strings"
)

// maxTemplates bounds the time that it takes to compare every pair of templates.
const maxTemplates = 500

// template is a mention that has ${namespace}, cut up once for all of its comparisons.
type template struct {
	mention
	// The shape starts with head, and head starts with before. Two templates with the same head
	// give the same name only to the same namespace.
	shape, head, before string
	// tail is the text after the last variable or *.
	tail  string
	isARN bool
	// bases are the base ARNs that could complete a short name to this ARN. Those that contain
	// ${namespace} are left out, since they would give the short name the same head.
	bases []string
}

// templates lists the distinct templates of a file.
func templates(rules []*Rule, target *cloud) (list []*template) {
	seen := map[string]bool{}
	for _, m := range mentionsOf(rules, target, isTemplate) {
		if seen[m.name] {
			continue
		}
		seen[m.name] = true
		before, after := templateHead(m.name)
		whole := shape(m.name)
		list = append(list, &template{
			mention: m, shape: whole, head: before + "$" + after, before: before,
			tail: whole[strings.LastIndexAny(whole, "$*")+1:], isARN: len(baseARNs(m.name)) > 0, bases: baseARNs(before),
		})
	}
	return list
}

// checkCollisions refuses a template that collides with an earlier template of the same file, or
// with one of the main file. Other included files do not count, or one team could break another's
// file. Their caps keep them apart: what a template could reach, its file could name outright.
func (r *fileReader) checkCollisions(rules []*Rule, target *cloud) {
	own := templates(rules, target)
	if len(own) > maxTemplates {
		r.add(own[maxTemplates].rule.line, "the file passes the limit of %d different templates", maxTemplates)
		return
	}
	for i, t := range own {
		collides := func(other *template) bool { return r.collide(t, other) }
		for _, others := range [][]*template{r.mainTemplates[target], own[:i]} {
			if at := slices.IndexFunc(others, collides); at >= 0 {
				r.add(t.rule.line, "%s and %s of %s could give different namespaces the same name; start both with the same text up to the separator after ${namespace}, or with different words",
					quote(t.name), quote(others[at].name), others[at].rule.title())
				break
			}
		}
		if r.effortLeft < 0 {
			r.add(t.rule.line, "the file's templates pass the limit on the work of comparing them; shorten their paths, or write all as ARNs or all as short names")
			return
		}
	}
}

// collide reports whether two templates could give the same name to different namespaces, under
// any base ARN.
func (r *fileReader) collide(a, b *template) bool {
	switch {
	case !strings.HasSuffix(a.tail, b.tail) && !strings.HasSuffix(b.tail, a.tail):
		return false
	case a.isARN == b.isARN:
		return r.collideUnder("", a, b)
	case b.isARN:
		a, b = b, a
	}
	return slices.ContainsFunc(a.bases, func(base string) bool { return r.collideUnder(base, a, b) })
}

// collideUnder compares a, which starts with the base, with what the base makes of b.
func (r *fileReader) collideUnder(base string, a, b *template) bool {
	before := a.before[len(base):]
	shared := before[:min(len(before), len(b.before))]
	if !strings.HasPrefix(b.before, shared) || a.head[len(base):] == b.head || r.effortLeft < 0 {
		return false
	}
	overlap, compared := compareShapes(a.shape[len(base):], b.shape)
	r.effortLeft -= compared
	return overlap
}
