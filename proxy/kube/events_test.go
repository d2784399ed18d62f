package kube

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/providers"
)

func withEvents(t *testing.T, test func(*testing.T, *apiserver.Server, *Client)) {
	synctest.Test(t, func(t *testing.T) {
		api := apiserver.New()
		client := clientOf(t, api)
		go client.SendEvents(t.Context())
		test(t, api, client)
	})
}

func podCalled(name string) providers.Caller {
	return providers.Caller{Namespace: "shop", Pod: name, UID: "uid-" + name}
}

func TestRepeatsAreCountedOnOneEvent(t *testing.T) {
	withEvents(t, func(t *testing.T, api *apiserver.Server, client *Client) {
		for range 601 {
			client.Event(podCalled("api"), "NoIdentity", "no rule matches")
			time.Sleep(time.Second)
		}
		events := api.Events()
		if len(events) != 1 || events[0].Count != 601 || len(api.Requests("", "events")) != 3 {
			t.Fatalf("%d requests made %+v", len(api.Requests("", "events")), events)
		}
		// These are what kubectl describe selects by.
		if on := events[0].InvolvedObject; on.Kind != "Pod" || on.Namespace != "shop" || on.Name != "api" || on.UID != "uid-api" {
			t.Errorf("the Event is on %+v", on)
		}

		api.Delete("events", "shop", events[0].Name)
		time.Sleep(time.Hour)
		client.Event(podCalled("api"), "NoIdentity", "no rule matches")
		if synctest.Wait(); len(api.Events()) != 1 {
			t.Error("an Event that the server had forgotten did not come back")
		}
	})
}

func TestAPodThatVariesItsRefusalsDoesNotSilenceItsNeighbour(t *testing.T) {
	withEvents(t, func(t *testing.T, api *apiserver.Server, client *Client) {
		for i := range 10000 {
			client.Event(podCalled("noisy"), "OtherIdentity", fmt.Sprint("asked for ", i))
		}
		client.Event(podCalled("quiet"), "NoIdentity", "no rule matches")
		synctest.Wait()
		if events := api.Events(); len(events) != podBurst+1 || events[podBurst].InvolvedObject.Name != "quiet" {
			t.Errorf("got %d Events", len(events))
		}
	})
}

func TestANodesEventsAreLimitedAndADroppedOneComesLater(t *testing.T) {
	withEvents(t, func(t *testing.T, api *apiserver.Server, client *Client) {
		for i := range 1000 {
			pod := podCalled(fmt.Sprint("pod-", i))
			pod.Namespace = pod.Pod
			client.Event(pod, "NoIdentity", "no rule matches")
		}
		time.Sleep(nodeInterval)
		client.Event(podCalled("pod-999"), "NoIdentity", "no rule matches")
		if synctest.Wait(); len(api.Events()) != nodeBurst+1 {
			t.Errorf("got %d Events", len(api.Events()))
		}
	})
}

func TestANamespaceOfManyPodsDoesNotUseUpTheNodesEvents(t *testing.T) {
	withEvents(t, func(t *testing.T, api *apiserver.Server, client *Client) {
		const seconds = 600
		for second := range seconds {
			for i := range 80 {
				client.Event(podCalled(fmt.Sprint("pod-", i)), "OtherIdentity", fmt.Sprint("asked for ", second))
			}
			time.Sleep(time.Second)
		}
		flood := len(api.Events())
		if least := nodeBurst - nodeReserve + int(seconds*time.Second/nodeInterval) - 1; flood < least {
			t.Errorf("alone on the node, the namespace got %d Events, and not %d", flood, least)
		}
		for i := range podBurst {
			client.Event(providers.Caller{Namespace: "quiet", Pod: "api", UID: "api"}, "NoIdentity", fmt.Sprint("cause ", i))
		}
		if synctest.Wait(); len(api.Events()) != flood+podBurst {
			t.Errorf("another namespace got %d of its %d Events", len(api.Events())-flood, podBurst)
		}
	})
}

func TestAnEventStaysShortPlainText(t *testing.T) {
	withEvents(t, func(t *testing.T, api *apiserver.Server, client *Client) {
		client.Event(podCalled(strings.Repeat("a.", 126)+"a"), "BadAnnotation", "\x1b[2J\n\u202e\xff"+strings.Repeat("é", 1<<20))
		synctest.Wait()
		events := api.Events()
		if len(events) != 1 {
			t.Fatalf("got %d Events", len(events))
		}
		if text := events[0].Message; len(text) > 1024 || !utf8.ValidString(text) || strings.ContainsAny(text, "\x1b\n\u202e") {
			t.Errorf("the message is %q", text)
		}
	})
}
