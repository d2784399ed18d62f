package main

import (
	"strings"
	"testing"
)

func TestAutoNeverGuessesThatThereIsNoCloud(t *testing.T) {
	for provider, want := range map[string]string{auto: "aws azure", "azure": "azure", "none": "none"} {
		if got := strings.Join(cloudNames(homeClouds(provider)), " "); got != want {
			t.Errorf("--provider %s allows %q, want %q", provider, got, want)
		}
	}
}
