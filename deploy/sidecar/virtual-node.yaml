# An example of the sidecar on an AKS virtual node (the classic add-on). Those nodes have no
# DaemonSets, init containers, hooks, downward API, managed identities or workload identity,
# so the sidecar is an ordinary container that signs in with a client secret.
#
# Replace the two images, the client id and the tenant id. Then create the Secret:
#
#   kubectl create secret generic worker-identity --from-file=client-secret=./client-secret
#
# See docs/sidecar.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        type: virtual-kubelet
      tolerations:
        - {key: virtual-kubelet.io/provider, operator: Exists}
        - {key: azure.com/aci, effect: NoSchedule}
      automountServiceAccountToken: false
      containers:
        - name: imds-proxy
          image: registry.example/imds-proxy:latest
          command: [/imds-proxy, sidecar]
          args:
            - --azure-client-id=11111111-2222-3333-4444-555555555555
            - --azure-tenant-id=66666666-7777-8888-9999-000000000000
            - --azure-client-secret-file=/identity/client-secret
            # Both containers get SIGTERM together, and the worker may need a token while it stops.
            - --shutdown-delay=20s
          volumeMounts:
            - {name: identity, mountPath: /identity, readOnly: true}
          resources:
            # Azure Container Instances counts memory in steps of 0.1 GB.
            requests: {cpu: 10m, memory: 100M}
            limits: {memory: 100M}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}

        - name: worker
          image: registry.example/worker:latest
          # These point SDKs at the sidecar. `imds-proxy sidecar --provider azure --print-env` prints them.
          env:
            - {name: IDENTITY_ENDPOINT, value: "http://127.0.0.1:8169/msi/token"}
            - {name: IDENTITY_HEADER, value: imds-proxy}
            - {name: AZURE_POD_IDENTITY_AUTHORITY_HOST, value: "http://127.0.0.1:8169"}
      volumes:
        - name: identity
          secret: {secretName: worker-identity}
