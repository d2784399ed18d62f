package aws

import (
	"bytes"
	"crypto/sha256"
	"encoding/base32"
	"encoding/json"
	"maps"
	"net/http"
	"regexp"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// timeLayout is the one form that botocore's expiry check parses.
const timeLayout = "2006-01-02T15:04:05Z"

func wireTime(t time.Time) string { return t.UTC().Format(timeLayout) }

// textHeader has the headers that IMDS gives to everything, JSON included. It never changes.
var textHeader = http.Header{"Content-Type": {"text/plain"}, "Server": {"EC2ws"}}

// plainText makes a reply for one request, which shares textHeader.
func plainText(body string) *providers.Reply {
	return &providers.Reply{Status: http.StatusOK, Header: textHeader, Body: []byte(body)}
}

// textReply makes a reply whose headers may be changed.
func textReply(status int, body []byte) *providers.Reply {
	return &providers.Reply{Status: status, Header: maps.Clone(textHeader), Body: body}
}

// credentialDocument is what IMDS serves under a role's name.
type credentialDocument struct {
	Code            string
	LastUpdated     string
	Type            string
	AccessKeyID     string `json:"AccessKeyId"`
	SecretAccessKey string
	Token           string
	Expiration      string
	AccountID       string `json:"AccountId,omitempty"`
}

// infoDocument is iam/info.
type infoDocument struct {
	Code               string
	LastUpdated        string
	InstanceProfileArn string
	InstanceProfileID  string `json:"InstanceProfileId"`
}

// regionDocument is the identity document where there is no instance.
type regionDocument struct {
	Region string `json:"region"`
}

// fieldName is the start of a line of an indented document.
var fieldName = regexp.MustCompile(`(?m)^(  "\w+"):`)

// jsonReply lays a document out as EC2 does, because shell scripts depend on the layout:
// one field on each line, a space on each side of the colon, and no final newline.
func jsonReply[D credentialDocument | infoDocument | regionDocument](document D) *providers.Reply {
	var body bytes.Buffer
	encoder := json.NewEncoder(&body)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(document) // structs of strings cannot fail
	return textReply(http.StatusOK, fieldName.ReplaceAll(bytes.TrimSpace(body.Bytes()), []byte("$1 :")))
}

// infoReply describes a role as the instance profile that the console would
// have made for it. There is no such profile, so its id is derived.
func infoReply(arn string) *providers.Reply {
	role, _ := parseRoleARN(arn)
	sum := sha256.Sum256([]byte(arn))
	return jsonReply(infoDocument{
		Code:               "Success",
		LastUpdated:        wireTime(time.Now()),
		InstanceProfileArn: iamARN(role.partition, role.account, "instance-profile/"+role.path+role.name),
		InstanceProfileID:  "AIPA" + base32.StdEncoding.EncodeToString(sum[:])[:17],
	})
}
