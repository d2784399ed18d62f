package migrate

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
)

// program is one of an old tool's executables.
type program struct {
	name string
	// runsIn reports whether a container runs it.
	runsIn func(*container) bool
	// switches are the flags that take no value.
	switches []string
	// fates lists the flags that migrate does not read, under the text that the report gives for them.
	fates map[string][]string
}

// component is a program as it runs in the cluster. If it was not found,
// place is empty and every flag has its default.
type component struct {
	program
	// place is the name of the DaemonSet or the pod in which it was found.
	place     string
	namespace string
	container container
	flags     map[string]string
	// read holds the flags that migrate has taken into account.
	read map[string]bool
	// nodes holds the nodes on which it runs.
	nodes map[string]bool
	// unlike names a second place where it runs with other flags, or in another namespace.
	unlike string
}

// find looks for a program in DaemonSets, which hold the intended flags, and
// then in pods. Anybody can give an image the program's name, so it prefers the given
// namespace, and then kube-system.
func (m *migration) find(wanted program, namespace string) *component {
	candidates := slices.Concat(m.DaemonSets, m.Pods)
	rank := func(p *pod) int { return slices.Index([]string{"kube-system", namespace}, p.Namespace()) }
	slices.SortStableFunc(candidates, func(a, b *pod) int { return cmp.Compare(rank(b), rank(a)) })
	found := &component{program: wanted, read: map[string]bool{}, nodes: map[string]bool{}}
	for _, p := range candidates {
		i := wanted.indexIn(p)
		if i < 0 {
			continue
		}
		in := container(p.Spec.Containers[i])
		flags := in.flags(wanted.switches)
		if found.place == "" {
			found.namespace = p.Namespace()
			found.place, found.container, found.flags = p.Name(), in, flags
		} else if !maps.Equal(flags, found.flags) || !found.runs(p) {
			found.unlike = cmp.Or(found.unlike, p.Name())
		}
		if p.Spec.NodeName != "" && found.runs(p) {
			found.nodes[p.Spec.NodeName] = true
		}
	}
	return found
}

// runs reports whether a pod is an instance of the component. A pod in another
// namespace is not, even if its image has the same name.
func (c *component) runs(p *pod) bool {
	return p.Namespace() == c.namespace && c.indexIn(p) >= 0
}

// indexIn returns the index of the pod's container that runs the program, or -1.
func (wanted *program) indexIn(p *pod) int {
	return slices.IndexFunc(p.Spec.Containers, func(c inventory.Container) bool { return wanted.runsIn((*container)(&c)) })
}

// container adds methods that read an old tool's image and command line.
type container inventory.Container

// imageName returns the image's name without its registry and path, and the image's tag.
func (c *container) imageName() (name, tag string) {
	image, _, _ := strings.Cut(c.Image, "@")
	name, tag, _ = strings.Cut(path.Base(image), ":")
	return name, tag
}

// is reports whether the image or the executable has this name.
func (c *container) is(name string) bool {
	image, _ := c.imageName()
	return image == name || strings.HasSuffix(image, "-"+name) || len(c.Command) > 0 && path.Base(c.Command[0]) == name
}

// olderThan is false if the image's tag is not a version.
func (c *container) olderThan(other string) bool {
	_, tag := c.imageName()
	own, err := version.ParseGeneric(tag)
	return err == nil && own.LessThan(version.MustParseGeneric(other))
}

var variableUse = regexp.MustCompile(`\$[({]?\w+[)}]?`)

// variable returns false if the variable is missing, or takes its value from another object.
func (c *container) variable(name string) (string, bool) {
	for _, variable := range c.Env {
		if variable.Name == name {
			return variable.Value, variable.ValueFrom == nil
		}
	}
	return "", false
}

// words returns the command line. It splits a shell's script into words, and fills in
// the variables whose values the manifest gives.
func (c *container) words() []string {
	words := slices.Concat(c.Command, c.Args)
	if len(words) > 2 && strings.HasSuffix(words[0], "sh") {
		words = strings.Fields(strings.NewReplacer("\\\n", " ", `"`, "", "'", "").Replace(strings.Join(words[2:], " ")))
	}
	for i, word := range words {
		words[i] = variableUse.ReplaceAllStringFunc(word, func(use string) string {
			if value, ok := c.variable(strings.Trim(use, "$(){}")); ok {
				return value
			}
			return use
		})
	}
	return words
}

// flags parses the command line. pflag cannot, because it must know every flag in advance.
func (c *container) flags(switches []string) map[string]string {
	flags := map[string]string{}
	words := c.words()
	for i, word := range words {
		if !strings.HasPrefix(word, "-") {
			continue
		}
		name, value, hasValue := strings.Cut(strings.TrimLeft(word, "-"), "=")
		positive, negated := strings.CutPrefix(name, "no-")
		switch {
		case hasValue:
		case negated:
			name, value = positive, "false"
		case slices.Contains(switches, name) || i+1 == len(words) || strings.HasPrefix(words[i+1], "-"):
			value = "true"
		default:
			value = words[i+1]
		}
		flags[name] = value
	}
	return flags
}

// flag returns a flag's value, and marks the flag as taken into account. If the value is in
// a ConfigMap or a Secret, it returns the default, and the report says that the flag was not carried over.
func (c *component) flag(name, byDefault string) string {
	value, set := c.flags[name]
	if !set || variableUse.MatchString(value) {
		return byDefault
	}
	c.read[name] = true
	return value
}

func (c *component) enabled(name string, byDefault bool) bool {
	on, _ := strconv.ParseBool(c.flag(name, strconv.FormatBool(byDefault))) // with an invalid value, the tool would not have started
	return on
}

// describe says what became of every flag. It leaves out the values, which may be secret.
func (c *component) describe() Component {
	described := Component{Name: c.name, Place: c.place, Image: c.container.Image, Flags: []Flag{}}
	for _, name := range slices.Sorted(maps.Keys(c.flags)) {
		described.Flags = append(described.Flags, Flag{Name: name, Fate: c.fate(name)})
	}
	return described
}

const (
	carriedOver = "taken into account"
	notNeeded   = "not needed"
	seeLog      = "not carried over; see the chart values log.level and log.format"
	seeMetrics  = "not carried over; see the chart value metrics.port"
)

func (c *component) fate(flag string) string {
	if c.read[flag] {
		return carriedOver
	}
	for fate, flags := range c.fates {
		if slices.Contains(flags, flag) {
			return fate
		}
	}
	if use := variableUse.FindString(c.flags[flag]); use != "" {
		return fmt.Sprintf("NOT CARRIED OVER: the manifest does not give the value of %s", use)
	}
	return "NOT CARRIED OVER: unknown to migrate"
}
