apiVersion: v1
kind: Namespace
metadata: {name: store}
---
apiVersion: v1
kind: ServiceAccount
metadata: {namespace: store, name: default}
---
apiVersion: v1
kind: Pod
metadata: {namespace: store, name: api, labels: {tier: api}}
spec: {terminationGracePeriodSeconds: 1, containers: [{name: main, image: "localhost/pod:e2e"}]}
---
apiVersion: v1
kind: Pod
metadata: {namespace: store, name: web}
spec: {terminationGracePeriodSeconds: 1, containers: [{name: main, image: "localhost/pod:e2e"}]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {namespace: store, name: no-metadata}
spec:
  podSelector: {}
  egress: [{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [169.254.169.254/32]}}]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {namespace: store, name: api}
spec:
  podSelector: {matchExpressions: [{key: tier, operator: In, values: [api, batch]}]}
  egress: [{to: [{ipBlock: {cidr: 169.254.169.254/32}}], ports: [{port: 80}]}]
---
apiVersion: v1
kind: Namespace
metadata: {name: builds}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {namespace: builds, name: closed}
spec: {podSelector: {}, policyTypes: [Egress]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {namespace: builds, name: dind}
spec:
  replicas: 0
  selector: {matchLabels: {job: dind}}
  template:
    metadata: {labels: {job: dind}}
    spec: {containers: [{name: main, image: "localhost/pod:e2e", securityContext: {privileged: true}}]}
