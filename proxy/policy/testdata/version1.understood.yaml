# hash a2b03a75b4e9fc81
version: 1
rules:
  - name: untrusted
    match:
      namespaces: [ci-*]
    deny: true
  - name: payments
    match:
      namespaces: [billing, payments]
      serviceAccounts: [api-*]
      podLabels: env in (prod,test),tier=backend
    aws:
      role: arn:aws:iam::111122223333:role/payments-api
      via: assume-role
      externalId: "007"
      session: pod
      sessionTags: true
      policyArns:
        - arn:aws:iam::aws:policy/ReadOnlyAccess
    azure:
      - clientId: aaaaaaaa-2222-3333-4444-555555555555
        via: managed-identity
        objectId: bbbbbbbb-2222-3333-4444-555555555555
        resourceId: /subscriptions/cccccccc-2222-3333-4444-555555555555/resourcegroups/shop/providers/microsoft.managedidentity/userassignedidentities/payments
        resources:
          - https://vault.azure.net
      - clientId: dddddddd-2222-3333-4444-555555555555
        via: federated
        tenantId: eeeeeeee-2222-3333-4444-555555555555
  - name: reports
    match:
      namespaces: [reports]
    aws:
      role: team/reports
      via: web-identity
  - name: legacy-host
    match:
      cidrs: [192.0.2.0/28, 198.51.100.7/32, '2001:db8::/64']
    aws:
      role: reports
      via: assume-role
    tokenlessCredentials: true
    allowPaths: [/latest/meta-data/system, user-data]
  - name: add-on
    match:
      namespaces: [kube-system]
      serviceAccounts: [ebs-csi-controller-sa]
    fallback: true
    aws:
      via: node
    azure:
      - via: node
