package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"
)

const (
	requestTimeout = 15 * time.Second
	listTimeout    = time.Minute
	pageSize       = "500"
)

// Meta is the part of an object's metadata that the proxy reads.
type Meta struct {
	Namespace         string            `json:"namespace,omitempty"`
	Name              string            `json:"name,omitempty"`
	UID               string            `json:"uid,omitempty"`
	ResourceVersion   string            `json:"resourceVersion,omitempty"`
	DeletionTimestamp string            `json:"deletionTimestamp,omitempty"`
	Labels            map[string]string `json:"labels,omitempty"`
	Annotations       map[string]string `json:"annotations,omitempty"`
}

// Object is any API object. Embed it beside the fields that are wanted.
type Object struct {
	Metadata Meta `json:"metadata"`
}

func (o Object) resourceVersion() string { return o.Metadata.ResourceVersion }

// IsNotFound reports whether the object, or its whole kind, does not exist.
func IsNotFound(err error) bool { return apierrors.IsNotFound(err) }

// IsForbidden reports whether the API server refused this user.
func IsForbidden(err error) bool { return apierrors.IsForbidden(err) }

// Get decodes the JSON at a path, such as /api/v1/nodes/NAME.
func Get[T any](ctx context.Context, c *Client, path string) (T, error) {
	var object T
	body, err := send(ctx, c.rest.Get().AbsPath(path))
	if err == nil {
		err = json.Unmarshal(body, &object)
	}
	if err != nil {
		return object, fmt.Errorf("get %s: %w", path, err)
	}
	return object, nil
}

// List returns every item at a path, such as /api/v1/pods, page by page. The
// query may be nil, or hold a fieldSelector or labelSelector.
func List[T any](ctx context.Context, c *Client, path string, query url.Values) ([]T, error) {
	var all []T
	if err := Pages(ctx, c, path, query, func(page []T) { all = append(all, page...) }); err != nil {
		return nil, err
	}
	return all, nil
}

// Pages is List for a caller that wants each page as it comes.
func Pages[T any](ctx context.Context, c *Client, path string, query url.Values, got func([]T)) error {
	for next := ""; ; {
		request := c.get(path, query).Param("limit", pageSize)
		if next != "" {
			request.Param("continue", next)
		}
		items, meta, err := readList(ctx, request, func(*T) {})
		if err != nil {
			return fmt.Errorf("list %s: %w", path, err)
		}
		got(items)
		if next = meta.Continue; next == "" {
			return nil
		}
	}
}

func (c *Client) get(path string, query url.Values) *rest.Request {
	request := c.rest.Get().AbsPath(path)
	for key, values := range query {
		for _, value := range values {
			request.Param(key, value)
		}
	}
	return request
}

// send returns the reply's body, or the server's own explanation.
func send(ctx context.Context, request *rest.Request) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	result := request.Do(ctx)
	if err := result.Error(); err != nil {
		return nil, err
	}
	return result.Raw()
}

func sendJSON[T any](ctx context.Context, request *rest.Request, body T) ([]byte, error) {
	data, err := json.Marshal(body)
	if err != nil {
		return nil, err
	}
	return send(ctx, request.Body(data))
}

type listMeta struct {
	ResourceVersion string `json:"resourceVersion"`
	Continue        string `json:"continue"`
}

func readList[T any](ctx context.Context, request *rest.Request, trim func(*T)) ([]T, listMeta, error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	body, err := request.Stream(ctx)
	if err != nil {
		return nil, listMeta{}, err
	}
	defer body.Close()
	return decodeList(body, trim)
}

// decodeList reads one item at a time: a node's pods run to megabytes of JSON,
// of which little is kept.
func decodeList[T any](body io.Reader, trim func(*T)) (items []T, meta listMeta, err error) {
	decoder := json.NewDecoder(body)
	if token, err := decoder.Token(); err != nil || token != json.Delim('{') {
		return nil, meta, errors.Join(errNotAList, err)
	}
	isList := false
	for decoder.More() {
		key, err := decoder.Token()
		if err != nil {
			return nil, meta, err
		}
		switch key {
		case "metadata":
			err = decoder.Decode(&meta)
		case "items":
			isList = true
			items, err = decodeItems(decoder, trim)
		default:
			err = decoder.Decode(new(json.RawMessage))
		}
		if err != nil {
			return nil, meta, err
		}
	}
	// A reply that was cut short must not pass for a shorter list.
	if _, err := decoder.Token(); err != nil || !isList {
		return nil, meta, errors.Join(errNotAList, err)
	}
	return items, meta, nil
}

var errNotAList = errors.New("the reply is not a whole list")

func decodeItems[T any](decoder *json.Decoder, trim func(*T)) ([]T, error) {
	token, err := decoder.Token()
	if err != nil || token == nil {
		return nil, err
	}
	if token != json.Delim('[') {
		return nil, errNotAList
	}
	var items []T
	for decoder.More() {
		var item T
		if err := decoder.Decode(&item); err != nil {
			return nil, err
		}
		trim(&item)
		items = append(items, item)
	}
	_, err = decoder.Token()
	return items, err
}
