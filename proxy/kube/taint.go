package kube

import (
	"context"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
)

// taintAttempts allows for the other agents that lift their own taints from a
// new node at the same moment.
const taintAttempts = 8

type node struct {
	Spec struct {
		Taints []struct {
			Key string `json:"key"`
		} `json:"taints"`
	} `json:"spec"`
}

type patchStep struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value string `json:"value,omitempty"`
}

// LiftTaint removes the taints with this key from the client's node, and no other taints. If the
// node has no such taint, nothing is written.
func (c *Client) LiftTaint(ctx context.Context, key string) error {
	var err error
	for range taintAttempts {
		if err = c.liftTaintOnce(ctx, key); !apierrors.IsConflict(err) && !apierrors.IsInvalid(err) {
			break
		}
	}
	if err != nil {
		return fmt.Errorf("lift the taint %s from node %s: %w; check --node-name, and that the proxy may get and patch "+
			"its node, which the chart value startupTaint.enabled=true allows", key, c.node, err)
	}
	return nil
}

func (c *Client) liftTaintOnce(ctx context.Context, key string) error {
	path := "/api/v1/nodes/" + c.node
	current, err := Get[node](ctx, c, path)
	if err != nil {
		return err
	}
	// A patch can name a taint only by its index. The "test" step fails the whole
	// patch if another agent has moved the taint meanwhile.
	var patch []patchStep
	for i, taint := range slices.Backward(current.Spec.Taints) {
		if taint.Key == key {
			at := fmt.Sprintf("/spec/taints/%d", i)
			patch = append(patch, patchStep{Op: "test", Path: at + "/key", Value: key}, patchStep{Op: "remove", Path: at})
		}
	}
	if patch == nil {
		return nil
	}
	_, err = sendJSON(ctx, c.rest.Patch(types.JSONPatchType).AbsPath(path), patch)
	return err
}
