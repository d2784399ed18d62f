package kube

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"

	"go.uber.org/zap"
)

type configMap struct {
	Object
	Data map[string]string `json:"data"`
	// BinaryData is where kubectl puts a file that is not UTF-8.
	BinaryData map[string][]byte `json:"binaryData"`
}

func (m configMap) entries() map[string][]byte {
	data := map[string][]byte{}
	maps.Copy(data, m.BinaryData)
	for key, text := range m.Data {
		data[key] = []byte(text)
	}
	return data
}

// ConfigMap returns a ConfigMap's entries.
func (c *Client) ConfigMap(ctx context.Context, namespace, name string) (map[string][]byte, error) {
	object, err := Get[configMap](ctx, c, "/api/v1/namespaces/"+namespace+"/configmaps/"+name)
	return object.entries(), err
}

// WatchConfigMap calls changed with the ConfigMap's entries, at the start and
// whenever they differ, until ctx ends. It passes an error if the ConfigMap is
// missing, or while it has never been read. A later outage is no verdict on the
// policy, and is only logged. An error from changed becomes an Event on the ConfigMap.
func (c *Client) WatchConfigMap(ctx context.Context, namespace, name string, changed func(data map[string][]byte, err error) error) error {
	var (
		last          [sha256.Size]byte
		read, failing bool
		about         = objectReference{APIVersion: "v1", Kind: "ConfigMap", Namespace: namespace, Name: name}
	)
	deliver := func(data map[string][]byte, err error) {
		if state := sha256.Sum256(fmt.Appendf(nil, "%v %q", err, data)); state != last {
			last = state
			if rejected := changed(data, err); rejected != nil && err == nil {
				c.raise(about, "PolicyRejected", rejected.Error())
			}
		}
	}
	update := func(object configMap) {
		about.UID = object.Metadata.UID
		deliver(object.entries(), nil)
	}
	missing := func(configMap) {
		deliver(nil, fmt.Errorf("the ConfigMap %s/%s does not exist; create it with the key policy.yaml, or correct --policy-configmap", namespace, name))
	}
	watch := Watch[configMap]{
		Path: "/api/v1/namespaces/" + namespace + "/configmaps", Field: "metadata.name", Value: name,
		Update: update, Delete: missing,
		Replace: func(list []configMap) {
			read = true
			if len(list) == 0 {
				missing(configMap{})
			} else {
				update(list[0])
			}
		},
		Report: func(err error) {
			switch {
			case err != nil && !read:
				deliver(nil, err)
			case err != nil && !failing:
				c.log.Warn("cannot watch the policy; the last one stays in force", zap.Error(err))
			case err == nil && failing:
				c.log.Info("watching the policy again")
			}
			failing = err != nil
		},
	}
	watch.Run(ctx, c)
	return nil
}
