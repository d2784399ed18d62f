package clouds

import (
	"errors"
	"net/url"
	"strings"

	"github.com/spf13/pflag"
)

// URLFlag adds a flag that takes an http or https URL. An empty value makes it nil.
func URLFlag(flags *pflag.FlagSet, target **url.URL, name, usage string) {
	flags.Var(urlValue{target}, name, usage)
}

type urlValue struct{ target **url.URL }

func (urlValue) Type() string { return "URL" }

func (v urlValue) String() string {
	if *v.target == nil {
		return ""
	}
	return (*v.target).String()
}

func (v urlValue) Set(value string) error {
	if value == "" {
		*v.target = nil
		return nil
	}
	parsed, err := url.Parse(strings.TrimRight(value, "/"))
	switch {
	case err != nil || parsed.Hostname() == "" || (parsed.Scheme != "http" && parsed.Scheme != "https"):
		return errors.New("use a URL that starts with http:// or https:// and names a host")
	case parsed.User != nil || parsed.RawQuery != "" || parsed.Fragment != "":
		return errors.New("use a URL without a user, query or fragment")
	}
	*v.target = parsed
	return nil
}
