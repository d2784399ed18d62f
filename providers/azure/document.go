package azure

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

const maxDocumentDepth = 32

// document is one api-version of /metadata/instance. Every path below that is
// served from the document, so that together they cost one upstream call.
type document struct {
	root *element

	mu      sync.RWMutex
	replies map[view]*providers.Reply
}

// view is one way to show an element.
type view struct {
	element *element
	text    bool
	hidden  parts
}

// element is a JSON value, with its members in the service's order.
type element struct {
	name string
	path string
	part parts
	// open is '{' or '[', and zero for a leaf.
	open     json.Delim
	children []*element
	leaf     json.Token
	// raw is a leaf as the service wrote it, escapes included.
	raw []byte
}

// parts is a set of the sensitive parts of the instance document, with a bit for each.
type parts uint8

// unlistedParts stands for every member at the top of the document that the path table does not list.
const unlistedParts parts = 1

var sensitiveParts = []struct {
	bit   parts
	path  string
	group providers.PathGroup
}{
	{2, userDataPath, providers.GroupUserData},
	{4, customDataPath, providers.GroupUserData},
	{8, publicKeysPath, providers.GroupPublicKeys},
}

// hiddenFrom returns the parts that a grant does not open.
func hiddenFrom(grant *providers.Grant) (hidden parts) {
	for _, part := range sensitiveParts {
		if !opens(grant, part.group, part.path) {
			hidden |= part.bit
		}
	}
	if !grant.Allows(providers.GroupUnlisted) {
		hidden |= unlistedParts
	}
	return hidden
}

// partAt returns the sensitive part that starts at a path, or zero.
func partAt(clean string) parts {
	for _, part := range sensitiveParts {
		if strings.EqualFold(clean, part.path) {
			return part.bit
		}
	}
	if strings.Count(clean, "/") == strings.Count(computePath, "/") && classify(http.MethodGet, clean).class != paths.Changing {
		return unlistedParts
	}
	return 0
}

func parseDocument(body []byte) (*document, error) {
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.UseNumber()
	root := &element{path: instancePath}
	if err := root.decode(decoder, body, 0); err != nil {
		return nil, err
	}
	if root.open != '{' || root.child("compute") == nil && root.child("network") == nil {
		return nil, errors.New("it has neither compute nor network")
	}
	return &document{root: root, replies: map[view]*providers.Reply{}}, nil
}

func (e *element) decode(decoder *json.Decoder, body []byte, depth int) error {
	if depth > maxDocumentDepth {
		return fmt.Errorf("it is nested more than %d deep", maxDocumentDepth)
	}
	start := decoder.InputOffset()
	token, err := decoder.Token()
	if err != nil {
		return err
	}
	open, container := token.(json.Delim)
	if !container {
		e.leaf, e.raw = token, bytes.TrimLeft(body[start:decoder.InputOffset()], ":, \t\r\n")
		return nil
	}
	e.open = open
	for decoder.More() {
		name := strconv.Itoa(len(e.children))
		if open == '{' {
			key, err := decoder.Token()
			if err != nil {
				return err
			}
			name, _ = key.(string)
		}
		child := &element{name: name, path: e.path + "/" + name}
		child.part = partAt(child.path)
		if err := child.decode(decoder, body, depth+1); err != nil {
			return err
		}
		e.children = append(e.children, child)
	}
	_, err = decoder.Token()
	return err
}

// find walks to a clean path under /metadata/instance. It is nil if there is none.
func (d *document) find(clean string) *element {
	at := d.root
	for rest := clean[len(instancePath):]; rest != "" && at != nil; {
		name, _, _ := strings.Cut(rest[1:], "/")
		at, rest = at.child(name), rest[1+len(name):]
	}
	return at
}

func (e *element) child(name string) *element {
	for _, child := range e.children {
		if len(child.name) == len(name) && strings.EqualFold(child.name, name) {
			return child
		}
	}
	return nil
}

// compute returns a leaf of instance/compute, or "".
func (d *document) compute(name string) string {
	if found := d.find(computePath + "/" + name); found != nil {
		return found.text()
	}
	return ""
}

// reply shows an element, and keeps the result for the next request.
func (d *document) reply(v view) *providers.Reply {
	d.mu.RLock()
	reply := d.replies[v]
	d.mu.RUnlock()
	if reply != nil {
		return reply
	}

	var out bytes.Buffer
	if v.text {
		v.element.writeText(&out, v.hidden)
		reply = newReply(http.StatusOK, contentText, out.Bytes())
	} else {
		v.element.writeJSON(&out, v.hidden)
		reply = jsonReply(http.StatusOK, out.Bytes())
	}
	if classify(http.MethodGet, v.element.path).class == paths.Sensitive || !v.text && v.element.discloses(v.hidden) {
		reply.Disclosure = &providers.Disclosure{Path: v.element.path}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.replies[v] = reply
	return reply
}

// discloses reports whether any descendant is sensitive and not hidden.
func (e *element) discloses(hidden parts) bool {
	for _, child := range e.children {
		if child.part&hidden == 0 && (child.part != 0 || child.discloses(hidden)) {
			return true
		}
	}
	return false
}

func (e *element) text() string {
	if e.leaf == nil {
		return ""
	}
	return fmt.Sprint(e.leaf)
}

// writeText writes a leaf's value, or a container's listing.
func (e *element) writeText(out *bytes.Buffer, hidden parts) {
	out.WriteString(e.text())
	for _, child := range e.children {
		if child.part&hidden != 0 {
			continue
		}
		if out.Len() > 0 {
			out.WriteByte('\n')
		}
		out.WriteString(child.name)
		if child.open != 0 {
			out.WriteByte('/')
		}
	}
}

func (e *element) writeJSON(out *bytes.Buffer, hidden parts) {
	if e.open == 0 {
		out.Write(e.raw)
		return
	}
	out.WriteByte(byte(e.open))
	start := out.Len()
	for _, child := range e.children {
		if child.part&hidden != 0 {
			continue
		}
		if out.Len() > start {
			out.WriteByte(',')
		}
		if e.open == '{' {
			out.Write(encodeJSON(child.name))
			out.WriteByte(':')
		}
		child.writeJSON(out, hidden)
	}
	if e.open == '{' {
		out.WriteByte('}')
	} else {
		out.WriteByte(']')
	}
}
