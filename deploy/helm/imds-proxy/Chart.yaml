apiVersion: v2
name: imds-proxy
description: Gives each pod its own AWS, Azure or Google identity from the metadata address.
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.25.0-0"
keywords: [aws, azure, gcp, iam, imds, managed-identity]
