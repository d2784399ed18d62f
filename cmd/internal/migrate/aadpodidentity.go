package migrate

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

var (
	nmiProgram   = program{executable: "nmi", notNeeded: aadNotNeeded}
	micProgram   = program{executable: "mic", notNeeded: aadNotNeeded}
	aadNotNeeded = []string{
		"node", "nmi-listen-address", "nmi-port", "http-probe-port", "MICNamespace", "retry-attempts-for-created", "retry-attempts-for-assigned",
		"find-identity-retry-interval", "set-retry-after-header", "ipt-update-interval-sec", "enable-conntrack-deletion", "allow-network-plugin-kubenet",
		"kubelet-config", "enableScaleFeatures", "enableProfile", "kubeconfig", "cloudconfig", "syncRetryDuration", "clientQps", "createDeleteBatch",
		"leader-election-instance", "leader-election-namespace", "leader-election-name", "leader-election-duration", "immutable-user-msis",
		"update-user-msi-max-retry", "update-user-msi-retry-interval", "identity-assignment-reconcile-interval",
	}
)

type azureException struct {
	kube.Object
	Spec struct{ PodLabels map[string]string }
}

// aadPodIdentity holds the flags and objects that decide a pod's identities.
type aadPodIdentity struct {
	*migration
	mic                 *component
	tool                *oldTool
	managed, namespaced bool
}

func (m *migration) readAADPodIdentity(ctx context.Context) *oldTool {
	nmi := m.find(nmiProgram, "")
	a := &aadPodIdentity{migration: m, mic: m.find(micProgram, nmi.namespace), managed: nmi.flag("operation-mode", "") == "managed"}
	m.ReadBindings(ctx)
	exceptions := inventory.List[azureException](ctx, m.Cluster, inventory.AADPodIdentityGroup+"azurepodidentityexceptions", inventory.Required)
	m.report.SecretProviderClasses = []SecretProviderClass{} // the report says so if there are none
	m.readSecretProviderClasses(ctx)

	t := &oldTool{env: policy.Env{Cloud: providers.Azure, Sources: policy.AADPodIdentity}, today: a.today, components: []*component{nmi}}
	if !a.managed {
		t.components = append(t.components, a.mic)
	}
	a.tool, a.namespaced = t, a.managed
	for _, part := range t.components {
		variable, _ := part.container.variable("FORCENAMESPACED")
		a.namespaced = part.enabled("forceNamespaced", false) || variable == "true" || a.namespaced
	}
	m.report.Values.TokenlessCredentials = !nmi.enabled("metadata-header-required", !nmi.container.olderThan("1.8.4"))
	t.allowPaths = []string{string(providers.GroupSignedIdentity), string(providers.GroupApproveEvents), string(providers.GroupUnlisted)}
	if nmi.enabled("block-instance-metadata", false) {
		m.note("NMI blocks /metadata/instance. imds-proxy serves it to every pod that is not denied, without its user data and keys.")
	} else {
		t.allowPaths = append(t.allowPaths, string(providers.GroupUserData), string(providers.GroupPublicKeys))
	}
	for _, exception := range exceptions {
		a.addException(exception)
	}
	a.addNotes()
	return t
}

// addException makes a rule for each label, because NMI excepts a pod that has any one of them.
func (a *aadPodIdentity) addException(e azureException) {
	name := e.Metadata.Namespace + "/" + e.Metadata.Name
	if len(e.Spec.PodLabels) == 0 {
		a.note("The exception %s has no labels, and gets no rule.", name)
	}
	for _, key := range slices.Sorted(maps.Keys(e.Spec.PodLabels)) {
		values := []string{e.Spec.PodLabels[key]}
		for _, p := range a.Pods {
			if value := p.Metadata.Labels[key]; p.Namespace() == e.Metadata.Namespace && strings.EqualFold(value, values[0]) {
				values = append(values, value) // NMI ignores case, and selectors do not
			}
		}
		slices.Sort(values)
		rule := podIdentity{node: true}.rule(providers.Azure)
		rule.Name = "exception-" + e.Metadata.Namespace + "-" + e.Metadata.Name
		rule.Match = policy.Match{Namespaces: []string{e.Metadata.Namespace}, PodLabels: fmt.Sprintf("%s in (%s)", key, strings.Join(slices.Compact(values), ","))}
		if _, err := labels.ValidatedSelectorFromSet(labels.Set{key: e.Spec.PodLabels[key]}); err != nil {
			a.note("The exception %s has %q, which no pod can have as a label, so it gets no rule.", name, key+"="+e.Spec.PodLabels[key])
			continue
		}
		a.tool.exceptions = append(a.tool.exceptions, rule)
	}
}

func (a *aadPodIdentity) addNotes() {
	var clientIDs []string
	for _, b := range a.Bindings {
		identity, refusal := policy.BoundIdentity(b.AzureBinding)
		if refusal != nil {
			a.note("In namespace %s, %v.", b.Namespace, refusal)
		} else if !slices.Contains(clientIDs, identity.ClientID) {
			clientIDs = append(clientIDs, identity.ClientID)
		}
	}
	if !a.managed && len(clientIDs) > 0 {
		a.note("imds-proxy attaches no identity to a VM, and MIC detaches them. First give MIC --immutable-user-msis=%s, "+
			"then attach each to every node pool: az vmss identity assign --resource-group GROUP --name SCALE_SET --identities RESOURCE_ID", strings.Join(clientIDs, ","))
	}
	if !a.namespaced {
		a.note("Bindings reach across namespaces today. Pods that rely on that get rules; a new namespace needs its own binding or rule.")
	}
	a.note("/host/token is not served. Volume drivers that call it must move to workload identity or to an identity of the node.")
	if len(a.report.SecretProviderClasses) > 0 {
		a.note("Whoever may write a SecretProviderClass can use any identity that is attached to the nodes, unseen by the proxy. Move the listed classes to workload identity.")
	}
	a.note("Whoever may write an AzureIdentityBinding can claim any identity on the VM, as today. Rules in place of bindings end that.")
}

func (a *aadPodIdentity) today(p *pod) podIdentity {
	if a.tool.excepts(p) || !a.managed && a.mic.runs(p) {
		return podIdentity{node: true}
	}
	var today podIdentity
	label := p.Metadata.Labels[policy.LabelBinding]
	for _, b := range a.Bindings {
		if b.Selector != label || label == "" && !a.managed {
			continue
		}
		if b.Missing || (b.Namespaced || a.namespaced) && b.Namespace != p.Namespace() {
			continue
		}
		identity, refusal := policy.BoundIdentity(b.AzureBinding)
		if refusal != nil {
			today.lost = append(today.lost, refusal.Error())
		} else if !slices.ContainsFunc(today.azure, func(known policy.Azure) bool { return known.ClientID == identity.ClientID }) {
			today.azure = append(today.azure, policy.Azure{ClientID: identity.ClientID, ResourceID: identity.ResourceID})
		}
	}
	if label != "" && slices.ContainsFunc(p.Spec.Volumes, mayUseHostToken) {
		today.lost = append(today.lost, "its Key Vault volume may get its token from /host/token, which is not served; move the driver to workload identity")
	}
	return today
}

func mayUseHostToken(v inventory.Volume) bool {
	return strings.EqualFold(v.FlexVolume.Options["usepodidentity"], "true") || v.CSI.Driver == "secrets-store.csi.k8s.io"
}

// readSecretProviderClasses reports the classes that use an identity of the nodes, or /host/token.
func (m *migration) readSecretProviderClasses(ctx context.Context) {
	type object struct {
		kube.Object
		Spec struct {
			Provider   string
			Parameters map[string]string
		}
	}
	for _, o := range inventory.List[object](ctx, m.Cluster, "/apis/secrets-store.csi.x-k8s.io/v1/secretproviderclasses", inventory.Optional) {
		for _, use := range []struct{ parameter, identity string }{
			{"useVMManagedIdentity", cmp.Or(strings.TrimSpace(o.Spec.Parameters["userAssignedIdentityID"]), "the node's default identity")},
			{"usePodIdentity", "the pod's identity, from /host/token, which is not served"},
		} {
			// The provider parses these parameters in the same way, and fails on a value that is not a boolean.
			if on, _ := strconv.ParseBool(strings.TrimSpace(o.Spec.Parameters[use.parameter])); on && o.Spec.Provider == "azure" {
				m.report.SecretProviderClasses = append(m.report.SecretProviderClasses, SecretProviderClass{o.Metadata.Namespace + "/" + o.Metadata.Name, use.parameter, use.identity})
			}
		}
	}
}
