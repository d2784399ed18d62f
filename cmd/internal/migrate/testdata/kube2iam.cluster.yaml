- {kind: Namespace, metadata: {name: shop}}
- kind: DaemonSet
  metadata: {namespace: kube-system, name: kube2iam}
  spec:
    template:
      spec:
        containers:
          - image: registry.example/jtblin/kube2iam:0.15.0
            env:
              - {name: BASE, value: "arn:aws:iam::111122223333:role/"}
              - {name: KEY, valueFrom: {configMapKeyRef: {name: settings, key: key}}}
            args: ["--base-role-arn=$(BASE)", --iptables, --default-role, basic, --api-token=hunter2, --verbose, "--namespace-key=$(KEY)", --novel]
- {kind: Pod, metadata: {namespace: shop, name: api, annotations: {iam.amazonaws.com/role: shop/api}}}
- {kind: Pod, metadata: {namespace: shop, name: typo, annotations: {iam.amazonaws.com/role: shop api}}}
- {kind: Pod, metadata: {namespace: shop, name: done, annotations: {iam.amazonaws.com/role: finished}}, status: {phase: Succeeded}}
- {kind: Pod, metadata: {namespace: shop, name: host, annotations: {iam.amazonaws.com/role: unused}}, spec: {hostNetwork: true}}
- kind: CronJob
  metadata: {namespace: shop, name: nightly}
  spec: {jobTemplate: {spec: {template: {metadata: {annotations: {iam.amazonaws.com/role: backup}}}}}}
- kind: Deployment
  metadata: {namespace: shop, name: idle}
  spec: {replicas: 0, template: {metadata: {annotations: {iam.amazonaws.com/role: idle}}}}
- kind: NetworkPolicy
  metadata: {namespace: shop, name: no-metadata}
  spec: {egress: [{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}}]}]}
- kind: NetworkPolicy
  metadata: {namespace: shop, name: internet}
  spec: {egress: [{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8]}}]}]}
- kind: CiliumClusterwideNetworkPolicy
  metadata: {name: metadata}
  spec: {egress: [{toCIDR: [169.254.169.254]}]}
- kind: NetworkPolicy
  metadata: {namespace: shop, name: only-metadata}
  spec: {egress: [{to: [{ipBlock: {cidr: 169.254.169.254/32}}, {ipBlock: {cidr: "fd00:ec2::254/128"}}]}]}
- kind: NetworkPolicy
  metadata: {namespace: untrusted, name: no-metadata}
  spec: {podSelector: {matchLabels: {app: runner}}, egress: [{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [169.254.169.254/32]}}]}]}
- kind: NetworkPolicy
  metadata: {namespace: ci, name: closed}
  spec: {policyTypes: [Egress]}
- {kind: Pod, metadata: {namespace: ci, name: build}, spec: {containers: [{securityContext: {privileged: true}}]}}
