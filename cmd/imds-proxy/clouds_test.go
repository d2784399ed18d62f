package main

import (
	"slices"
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

func TestFederateTakesSpacesAndEmptyNames(t *testing.T) {
	federated, err := federatedClouds([]string{"aws", " Azure ", ""})
	if names := cloudNames(federated); err != nil || !slices.Equal(names, []string{"aws", "azure"}) {
		t.Errorf("got %q, %v", names, err)
	}
}
