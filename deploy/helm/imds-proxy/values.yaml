image:
  # Required. No image is published: `make image REGISTRY=...` pushes one to your registry.
  repository: ""
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:...; used in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# serve, or remove: each pod takes the rules and the taint off its node and the node's pods, then reports ready.
# Roll out `remove` before uninstalling, or pods stay cut off from the metadata address.
mode: serve

# The nodes' cloud: auto, aws, azure, or none for nodes in neither.
provider: auto
# Other clouds to serve, of aws, azure and gcp. They need serviceAccountTokens.enabled.
federate: []
# The nodes' own metadata service, for a rule's relayPaths when the provider is none.
upstream: ""

# The policy. A change reaches running pods without a restart.
policy:
  version: 1
  rules: []
  # - name: payments
  #   match: {namespaces: [payments], serviceAccounts: [api]}
  #   aws: {role: payments-api}
  #   azure: [{clientId: 11111111-2222-3333-4444-555555555555}]
# The policy as text, in place of `policy`: --set-file policyFile=policy.yaml
policyFile: ""
# Files for the policy's `include`, by name, each as text or as YAML. Several values files add up.
policyFiles: {}
#   payments.yaml: {version: 1, rules: [...]}
# A ConfigMap of your own in the release's namespace, with the key policy.yaml, in place of `policy`.
existingPolicyConfigMap: ""

# The annotations that give an identity to a pod whose rule names none; [] for none.
# gke may be added, and so may aad-pod-identity, which brings the right to read its custom resources.
annotations: [irsa, workload-identity, kube2iam, kiam]

# Hand out credentials without the IMDSv2 token or the Metadata header, for old clients.
tokenlessCredentials: false
# Requests a second for each pod; 0 is no limit.
podRateLimit: 1000

# The right to mint service account tokens, which web-identity and federated identities need.
# Admission policies confine it, so it needs Kubernetes 1.30.
serviceAccountTokens:
  enabled: false
  # The only audiences that a token may have, beside aws.tokenAudience and that of
  # gcp.workloadIdentityProvider. Never list the API server's.
  audiences:
    - sts.amazonaws.com
    - api://AzureADTokenExchange
    - api://AzureADTokenExchangeUSGov
    - api://AzureADTokenExchangeChina
  # Refuse tokens for pods on other nodes. The API server evaluates this once for each pod of the
  # namespace, which slows every token request in namespaces with thousands of pods.
  confineToNode: true

aws:
  # Completes bare role names. Empty means the node's account.
  baseRoleArn: ""
  # A role that is assumed first, and that then makes every AssumeRole call.
  intermediateRole: ""
  # Empty means the STS of the node's region.
  stsEndpoint: ""
  # Empty means the node's region.
  region: ""
  # The audience of web identity tokens. Empty means sts.amazonaws.com.
  tokenAudience: ""
  # Send the session tags of EKS Pod Identity, for this cluster.
  clusterArn: ""
  # Let a federated AWS serve an identity document, from which Java and .NET read the region.
  identityDocument: false

azure:
  # The tenant of federated identities that name none.
  tenantId: ""
  # Empty means the Entra of the node's cloud.
  authorityHost: ""

gcp:
  # projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/NAME
  workloadIdentityProvider: ""
  projectId: ""
  # Empty means Google's.
  stsEndpoint: ""
  iamEndpoint: ""

# Lift this taint from a node once its proxy is ready. Your node groups put it on.
# An admission policy confines the right, so it needs Kubernetes 1.30.
startupTaint:
  enabled: false
  key: imds-proxy/not-ready

# Groups that may run status, doctor, explain and identities of `kubectl imds-proxy`.
# An admission policy holds their right of exec to those commands, so it needs Kubernetes 1.30.
readerGroups: []

# Reach the API server at this name or address, not at its ClusterIP. Its certificate must list it.
apiServer:
  host: ""
  port: 443

# Also drop, in eBPF, the requests that skip netfilter. false leaves out the capability BPF.
uplinkGuard: true
# Where the container runtime mounts pods' network namespaces on the node: a folder, or a list of them.
netnsDir: /var/run/netns
# Where the container runtime keeps its CNI results on the node.
cniCacheDir: /var/lib/cni

metrics:
  # The node's port for /metrics, /healthz and /readyz.
  port: 9169
  # Listen on the node's address rather than on loopback, so that Prometheus can scrape it.
  onNodeAddress: false
  podMonitor:
    # Needs the Prometheus Operator, and implies onNodeAddress.
    enabled: false
    interval: 30s
    # The labels that your Prometheus selects PodMonitors by.
    labels: {}
  # The alerts, for the Prometheus Operator.
  prometheusRule:
    enabled: false
    labels: {}
  # The dashboard, as a ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    # Empty means the release's namespace.
    namespace: ""
    # Empty means grafana_dashboard: "1".
    labels: {}

log:
  level: info
  format: json

# A job that runs `imds-proxy check` on the policy before an install, upgrade or rollback.
# With existingPolicyConfigMap it runs afterwards.
check:
  enabled: true
  # The job prefers the nodes of the proxy's nodeSelector, and is held only to this one.
  nodeSelector: {}
  # The start-up taint is tolerated as well, and so is any that `tolerations` names by key.
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}

# Nodes that run an old and a new pod side by side during an upgrade: a number or a percentage.
maxSurge: 10%
# How long a new pod must stay ready before the old one, which can still take over, is stopped.
minReadySeconds: 10

# Of the proxy and of the check. The limit covers the worst case: about 30 MiB for the proxy,
# 64 for what pods can make it hold, and 128 to load a policy. The CPU request lets the proxy
# enter a new pod before the pod's first instruction, even on a busy node.
resources:
  requests:
    cpu: 100m
    memory: 40Mi
  limits:
    memory: 256Mi

priorityClassName: system-node-critical
# Added to the chart's own choice of Linux nodes that are not virtual.
nodeSelector: {}
affinity: {}
# Pods on a node whose taint is not tolerated have no proxy, and reach the real metadata service.
tolerations:
  - operator: Exists

serviceAccount:
  create: true
  # Empty means the DaemonSet's name.
  name: ""
  annotations: {}
# For the proxy's container, where SELinux keeps it from the node's folders or from pods' namespaces: {type: spc_t}
seLinuxOptions: {}

# Labels for every object and pod.
commonLabels: {}
podLabels: {}
podAnnotations: {}

# More flags for `imds-proxy serve`.
extraArgs: []
# More environment variables, such as HTTPS_PROXY and NO_PROXY.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
