package aws

import (
	"net/http"
	"path"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

func allow(groups ...providers.PathGroup) providers.Grant {
	return providers.Grant{AllowGroups: groups}
}

func allowEverything() providers.Grant {
	return allow(providers.GroupUserData, providers.GroupPublicKeys, providers.GroupTags,
		providers.GroupSignedIdentity, providers.GroupUnlisted)
}

// crawl follows every line of every listing, and returns the items by path.
func (p *pod) crawl(dir string, headers ...string) map[string]string {
	p.f.t.Helper()
	items := map[string]string{}
	for name := range strings.SplitSeq(p.read(dir, headers...), "\n") {
		if index, _, isKey := strings.Cut(name, "="); isKey {
			name = index + "/"
		}
		if name == "meta-data" || name == "dynamic" || name == "instance" && strings.HasSuffix(dir, "/tags/") { // listed without their slash
			name += "/"
		}
		if !strings.HasSuffix(name, "/") {
			items[dir+name] = p.read(dir+name, headers...)
			continue
		}
		for path, body := range p.crawl(dir+name, headers...) {
			items[path] = body
		}
	}
	return items
}

func TestAllThatIsListedCanBeReadUnderEveryVersionAndNoneOfItIsTheNodes(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		f.imds.InterruptSpot()
		f.imds.Set("meta-data/brand-new", emulator.NodeSecret)
		p := f.podWithRole("api")
		for _, version := range []string{"/latest/", "/1.0/", "/2021-07-15/"} {
			items := p.crawl(version, p.token())
			want(t, "the VPC", items[version+"meta-data/network/interfaces/macs/"+emulator.AWSMAC+"/vpc-id"], emulator.AWSVPCID)
			if items[version+"meta-data/iam/security-credentials/api"] == "" || len(items) < 65 {
				t.Errorf("only %d items under %s", len(items), version)
			}
			for path, body := range items {
				if strings.Contains(body, emulator.NodeSecret) || strings.Contains(path+body, emulator.AWSNodeRole) {
					t.Errorf("%s gave %s", path, body)
				}
			}
		}
	})
}

func TestTheTableKnowsEveryItemOfAnInstance(t *testing.T) {
	inFakeTime(t, func(t *testing.T, f *fixture) {
		f.imds.InterruptSpot()
		for path := range f.pod(allowEverything()).crawl("/latest/") {
			if target := resolve(path); target.name == "" {
				t.Errorf("%s is unlisted", path)
			}
		}
	})
}

func TestEachGroupOpensItsOwnPathsOnly(t *testing.T) {
	groups := map[providers.PathGroup][]string{
		providers.GroupUserData:       {"/latest/user-data", "/1.0/User-Data/"},
		providers.GroupPublicKeys:     {metaData + "public-keys", metaData + "public-keys/0/openssh-key"},
		providers.GroupTags:           {metaData + "tags/instance", metaData + "tags/instance/Name"},
		providers.GroupSignedIdentity: {"/latest/dynamic/instance-identity/pkcs7", "/latest/dynamic/instance-identity/ecdsa"},
		providers.GroupUnlisted:       {metaData + "brand-new", metaData + "placement/rack"},
	}
	inFakeTime(t, func(t *testing.T, f *fixture) {
		for _, path := range []string{"meta-data/brand-new", "meta-data/placement/rack", "dynamic/instance-identity/ecdsa"} {
			f.imds.Set(path, emulator.NodeSecret)
		}
		for granted := range groups {
			p := f.pod(allow(granted))
			for group, paths := range groups {
				for _, path := range paths {
					switch a := p.get(path); {
					case group == granted && (a.Status != http.StatusOK || a.Disclosure == nil || a.Disclosure.Path == ""):
						t.Errorf("%s with its group: %d, disclosure %v", path, a.Status, a.Disclosure)
					case group == granted:
					case group == providers.GroupUnlisted:
						wantRefusal(t, a, http.StatusNotFound, providers.ReasonSensitivePath, `allowPaths: ["`+path+`"]`)
					default:
						wantRefusal(t, a, http.StatusNotFound, providers.ReasonSensitivePath, "allowPaths: ["+string(group)+"]")
					}
				}
			}
		}
	})
}

func TestAnExactPathOpensItselfAndTheListingsThatLeadToIt(t *testing.T) {
	p := newFixture(t).pod(providers.Grant{AllowPaths: []string{"/2021-07-15/meta-data/tags/instance/Name/", "/metadata/instance"}})
	want(t, "the tag", p.read(metaData+"tags/instance/Name"), emulator.NodeSecret+"-name")
	want(t, "the listing", p.read(metaData+"tags/instance"), "Name")
	want(t, "the top listing", p.read("/latest"), "dynamic\nmeta-data")
	wantRefusal(t, p.get(metaData+"tags/instance/team"), http.StatusNotFound, providers.ReasonSensitivePath)
}

func TestNoGrantOpensTheNodesOtherCredentials(t *testing.T) {
	f := newFixture(t)
	p := f.podAs(providers.AWSIdentity{Via: providers.ViaNode})
	p.Grant.AllowGroups = allowEverything().AllowGroups
	for _, path := range []string{
		metaData + "identity-credentials", metaData + "Identity-Credentials/ec2/security-credentials/ec2-instance",
		metaData + "iam/future-credentials/x", metaData + "iam/info/x", "/latest/api/", "/latest/api/other",
	} {
		p.Grant.AllowPaths = []string{path}
		wantRefusal(t, p.get(path, p.token()), http.StatusNotFound, providers.ReasonForbiddenPath)
	}
	want(t, "upstream calls", f.imds.Count(""), 0)
}

func TestIAMIsListedForAPodWithARoleWhateverTheNodeHas(t *testing.T) {
	for _, nodeHasNone := range []bool{false, true} {
		f := newFixture(t, func(s *setup) { s.node.NoRole = nodeHasNone })
		want(t, "with a role", strings.Count(f.podWithRole("api").read(metaData), "\niam/\n"), 1)
		want(t, "without one", strings.Count(f.pod(providers.Grant{}).read(metaData), "iam"), 0)
	}
}

func TestAnotherCloudsProbeIs404AtOnce(t *testing.T) {
	p := newFixture(t).pod(providers.Grant{})
	p.Refusal = providers.Refuse(providers.ReasonUnknownCaller, http.StatusServiceUnavailable, "it was asked who calls")
	for _, path := range []string{"/metadata/identity/oauth2/token", "/metadata/instance", "/computeMetadata/v1/project/project-id", "/opc/v2/instance/"} {
		wantRefusal(t, p.get(path), http.StatusNotFound, providers.ReasonProbe)
	}
	wantRefusal(t, p.get("/", "Metadata-Flavor: Google"), http.StatusNotFound, providers.ReasonProbe)
	wantRefusal(t, p.get("/meta-data/mac"), http.StatusNotFound, providers.ReasonBadRequest, "/latest/meta-data/")
}

func TestADeniedPodGetsNotEvenMetadata(t *testing.T) {
	f := newFixture(t)
	f.pod(providers.Grant{}).read(metaData + "mac") // so that it is cached
	p := f.pod(providers.Grant{})
	p.Refusal = providers.Refuse(providers.ReasonDenied, http.StatusForbidden, "denied")
	for _, path := range []string{"/", metaData + "mac", credentials} {
		wantRefusal(t, p.get(path, p.token()), http.StatusForbidden, providers.ReasonDenied)
	}
}

func FuzzPath(f *testing.F) {
	for _, seed := range []string{
		"", "/", "//latest//meta-data//mac/", "/LATEST/Meta-Data/IAM/security-credentials/node-role", "/1.0/user-data/x",
		metaData + "mac/../iam/info", metaData + `x\..\iam`, metaData + "%69am/info", metaData + "iam./info", metaData + "iam;/info",
		metaData + "iam /info", metaData + "tags/instance/..", metaData + "tags/instance/a.", metaData + "identity-credentialſ/",
		metaData + "network/interfaces/macs/0E:49:61:0F:C3:11/ipv4-associations/203.0.113.25", metaData + "block-device-mapping/ebs007",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, sent string) {
		target := resolve(sent)
		if target.problem != 0 && target.class != paths.Never {
			t.Fatalf("%q has a problem, yet is %v", sent, target.class)
		}
		if target.class == paths.Never || target.class == paths.Identity || target.upstream == "/" {
			return
		}
		up := strings.TrimSuffix(target.upstream, "/")
		if !strings.HasPrefix(up+"/", latestPrefix) || path.Clean(up) != up || strings.ContainsAny(up, "%\\;?# \x00\t\r\n") {
			t.Fatalf("%q goes upstream as %q", sent, up)
		}
		if again := resolve(target.upstream); again != target {
			t.Fatalf("%q is %+v, but its upstream path is %+v", sent, target, again)
		}
		under := func(dir string) bool { return strings.HasPrefix(strings.ToLower(up)+"/", latestPrefix+dir) }
		if under(iamDir) || under("meta-data/identity-credentials/") || under("api/") ||
			under("user-data/") && target.group != providers.GroupUserData {
			t.Fatalf("%q reaches %q as %v", sent, up, target.class)
		}
	})
}
