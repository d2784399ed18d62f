package apiserver

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
)

const bookmarkInterval = time.Minute

func (s *Server) serveList(w http.ResponseWriter, r *http.Request, request Request) error {
	selector, err := fields.ParseSelector(request.FieldSelector)
	if err != nil {
		return err
	}
	for _, term := range selector.Requirements() {
		if term.Field != "metadata.name" && (term.Field != "spec.nodeName" || request.Resource != "pods") {
			return fmt.Errorf("field label not supported: %s", term.Field)
		}
	}
	byLabel, err := labels.Parse(r.URL.Query().Get("labelSelector"))
	if err != nil {
		return err
	}
	selects := func(o object) bool {
		return o.resource == request.Resource && (request.Namespace == "" || o.namespace == request.Namespace) &&
			selector.Matches(fields.Set{"metadata.name": o.name, "spec.nodeName": o.node}) && byLabel.Matches(labels.Set(o.labels))
	}
	from, _ := strconv.Atoi(request.ResourceVersion)
	if request.Verb == "watch" {
		s.serveWatch(w, r, from, selects)
		return nil
	}

	s.mu.Lock()
	version, found := s.version, s.selected(selects)
	s.mu.Unlock()
	if from > version {
		return tooNew()
	}
	list := struct {
		Metadata metav1.ListMeta   `json:"metadata"`
		Items    []json.RawMessage `json:"items"`
	}{Metadata: metav1.ListMeta{ResourceVersion: strconv.Itoa(version)}}
	skip, _ := strconv.Atoi(r.URL.Query().Get("continue"))
	found = found[min(skip, len(found)):]
	if limit, _ := strconv.Atoi(r.URL.Query().Get("limit")); limit > 0 && len(found) > limit {
		found, list.Metadata.Continue = found[:limit], strconv.Itoa(skip+limit)
	}
	for _, o := range found {
		list.Items = append(list.Items, o.data)
	}
	return json.NewEncoder(w).Encode(list)
}

func (s *Server) selected(selects func(object) bool) (found []object) {
	for _, o := range s.objects {
		if selects(o) {
			found = append(found, o)
		}
	}
	slices.SortFunc(found, func(a, b object) int {
		return cmp.Or(cmp.Compare(a.namespace, b.namespace), cmp.Compare(a.name, b.name))
	})
	return found
}

func tooNew() error {
	err := apierrors.NewTimeoutError("Too large resource version", 1)
	err.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: metav1.CauseTypeResourceVersionTooLarge}}
	return err
}

type watchEvent struct {
	Type   string          `json:"type"`
	Object json.RawMessage `json:"object"`
}

func (s *Server) serveWatch(w http.ResponseWriter, r *http.Request, from int, selects func(object) bool) {
	s.mu.Lock()
	s.watches++
	outages := s.outages
	s.mu.Unlock()
	defer s.edit(func() { s.watches-- })

	seconds, _ := strconv.Atoi(r.URL.Query().Get("timeoutSeconds"))
	timeout := time.After(time.Duration(cmp.Or(seconds, 3600)) * time.Second)
	bookmarks := time.NewTicker(bookmarkInterval)
	defer bookmarks.Stop()
	var events []watchEvent
	for {
		s.mu.Lock()
		moved, cut, reached := s.moved, s.outages != outages, from <= s.version
		due, next, err := s.changesSince(from)
		s.mu.Unlock()
		if cut {
			panic(http.ErrAbortHandler)
		}
		for _, c := range due {
			if from = c.version; selects(c.object) {
				events = append(events, watchEvent{c.kind, c.object.data})
			}
		}
		if err != nil {
			events = append(events, watchEvent{"ERROR", encode(statusOf(err))})
		}
		for _, event := range events {
			_ = json.NewEncoder(w).Encode(event)
		}
		if events = nil; http.NewResponseController(w).Flush() != nil || err != nil {
			return
		}
		select {
		case <-r.Context().Done():
			return
		case <-timeout:
			return
		case <-moved:
		case <-next:
		case <-bookmarks.C:
			if reached && r.URL.Query().Get("allowWatchBookmarks") == "true" {
				mark := metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{ResourceVersion: strconv.Itoa(from)}}
				events = []watchEvent{{"BOOKMARK", encode(mark)}}
			}
		}
	}
}

// changesSince returns the changes that a watch may send now, and a timer for
// the first of those that are delayed. Like the real server, it has no error for a
// version that lies in the future, as after a restore of etcd: that watch is silent.
func (s *Server) changesSince(version int) (due []change, next <-chan time.Time, err error) {
	switch {
	case version < s.oldest:
		return nil, nil, apierrors.NewResourceExpired("too old resource version")
	case s.held:
		return nil, nil, nil
	}
	first, _ := slices.BinarySearchFunc(s.history, version+1, func(c change, v int) int { return c.version - v })
	due = s.history[first:]
	for i, c := range due {
		if wait := time.Until(c.at.Add(s.delay)); wait > 0 {
			return due[:i], time.After(wait), nil
		}
	}
	return due, nil, nil
}
