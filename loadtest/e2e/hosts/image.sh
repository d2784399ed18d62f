# Writes an image's files to standard output: busybox, curl, and a program that asks for
# credentials as an SDK does, but never asks twice.
set -eu
cd "$(mktemp -d)"
curl=$(PATH=/usr/bin command -v curl)
mkdir bin
cp --parents --dereference "$curl" $(ldd "$curl" | grep -o '/[^ ]*') .
find "$IMDS_TOOLS/engines" -path '*/bin/busybox' -exec cp {} bin/ \;
chroot . /bin/busybox --install -s /bin
cat >bin/credentials <<'END'
#!/bin/sh
ask() { curl --silent --show-error --fail-with-body --max-time "${TIMEOUT:-20}" "$@"; }
latest=http://169.254.169.254/latest
roles=$latest/meta-data/iam/security-credentials/
reply=$(ask -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' $latest/api/token 2>&1) &&
  token="X-aws-ec2-metadata-token: $reply" &&
  reply=$(ask -H "$token" $roles 2>&1) &&
  reply=$(ask -H "$token" "$roles$reply" 2>&1)
echo $reply
END
chmod 755 . bin/credentials
tar -c .
