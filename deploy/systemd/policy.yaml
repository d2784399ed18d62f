version: 1
# Write one rule for each Docker network. A container on any other network gets harmless metadata
# and no credentials.
rules:
  - name: reports
    match: {cidrs: [172.30.1.0/24]}
    aws: {role: reports}
    azure: [{clientId: 11111111-2222-3333-4444-555555555555}]
