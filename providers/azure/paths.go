package azure

import (
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

const (
	rootPath       = "/metadata"
	versionsPath   = "/metadata/versions"
	instancePath   = "/metadata/instance"
	computePath    = "/metadata/instance/compute"
	networkPath    = "/metadata/instance/network"
	userDataPath   = "/metadata/instance/compute/userData"
	customDataPath = "/metadata/instance/compute/customData"
	publicKeysPath = "/metadata/instance/compute/publicKeys"
	attestedPath   = "/metadata/attested/document"
	eventsPath     = "/metadata/scheduledevents"
	identityPath   = "/metadata/identity"
	tokenPath      = "/metadata/identity/oauth2/token"
	infoPath       = "/metadata/identity/info"
)

// pathRow is one row of the path table.
type pathRow struct {
	method string
	path   string
	// subtree extends the row to everything under its path.
	subtree bool
	class   paths.Class
	// group is the value of allowPaths that opens a sensitive row.
	group providers.PathGroup
}

// table classifies paths. The first row that matches counts.
var table = []pathRow{
	{method: http.MethodGet, path: tokenPath, class: paths.Identity},
	{method: http.MethodGet, path: infoPath, class: paths.Identity},
	{method: http.MethodGet, path: instancePath, class: paths.Changing},
	{method: http.MethodGet, path: computePath, class: paths.Changing},
	{method: http.MethodGet, path: userDataPath, subtree: true, class: paths.Sensitive, group: providers.GroupUserData},
	{method: http.MethodGet, path: customDataPath, subtree: true, class: paths.Sensitive, group: providers.GroupUserData},
	{method: http.MethodGet, path: publicKeysPath, subtree: true, class: paths.Sensitive, group: providers.GroupPublicKeys},
	{method: http.MethodGet, path: computePath + "/tags", subtree: true, class: paths.Changing},
	{method: http.MethodGet, path: computePath + "/tagsList", subtree: true, class: paths.Changing},
	{method: http.MethodGet, path: computePath + "/storageProfile", subtree: true, class: paths.Changing},
	{method: http.MethodGet, path: computePath, subtree: true, class: paths.Static},
	{method: http.MethodGet, path: networkPath, subtree: true, class: paths.Changing},
	{method: http.MethodGet, path: versionsPath, class: paths.Static},
	{method: http.MethodGet, path: "/metadata/loadbalancer", class: paths.Changing},
	{method: http.MethodGet, path: eventsPath, class: paths.Changing},
	{method: http.MethodPost, path: eventsPath, class: paths.Sensitive, group: providers.GroupApproveEvents},
	{method: http.MethodGet, path: attestedPath, class: paths.Sensitive, group: providers.GroupSignedIdentity},
	{method: http.MethodGet, path: "/metadata/reprovisiondata", class: paths.Sensitive, group: providers.GroupUserData},
}

// These rows stand for the paths that the table does not list.
var (
	never    = pathRow{class: paths.Never}
	unlisted = pathRow{method: http.MethodGet, class: paths.Sensitive, group: providers.GroupUnlisted}
)

// classify finds the row of a clean path. If the path is served, but not by
// this method, the row's method differs.
func classify(method, clean string) *pathRow {
	var otherMethod *pathRow
	for i := range table {
		row := &table[i]
		switch {
		case !row.matches(clean):
		case row.method == method:
			return row
		case otherMethod == nil:
			otherMethod = row
		}
	}
	switch {
	case otherMethod != nil:
		return otherMethod
	case paths.HasSegment(clean, "identity"), !paths.Within(clean, rootPath):
		return &never
	case paths.HasSegment(clean, "instance") && !paths.Within(clean, instancePath),
		paths.HasSegment(clean, "attested") && paths.HasSegment(clean, "document"),
		paths.Within(attestedPath, clean):
		// This is another route to a listed path, or a parent of a listed path. The group "unlisted" must
		// not open it, because the listed path needs a group of its own.
		return &never
	}
	return &unlisted
}

func (row *pathRow) matches(clean string) bool {
	if row.subtree {
		return paths.Within(clean, row.path)
	}
	return len(clean) == len(row.path) && strings.EqualFold(clean, row.path)
}

var looseDot = regexp.MustCompile(`\.($|[^a-zA-Z0-9])`)

// plainPath reports whether the service can read a clean path in only one way. The service may
// decode twice, fold Unicode, or drop the text after a semicolon or a last dot, so a path that
// could be changed by any of those is refused.
func plainPath(clean string) bool {
	return paths.Plain(clean, "/-_.") && (!strings.Contains(clean, ".") || !looseDot.MatchString(clean))
}

// opens reports whether a grant opens a sensitive path, by its group or by name.
func opens(grant *providers.Grant, group providers.PathGroup, clean string) bool {
	return grant.Allows(group) ||
		slices.ContainsFunc(grant.AllowPaths, func(allowed string) bool { return strings.EqualFold(paths.Clean(allowed), clean) })
}
