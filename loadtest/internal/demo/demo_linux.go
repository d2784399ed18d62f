package demo

import (
	"fmt"
	"io"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// Clouds returns the clouds that have a story.
func Clouds() []string { return []string{"aws", "azure", "none"} }

// Pods returns the pods of every story. The first two have an identity of
// their own name.
func Pods() []string { return []string{"payments", "reports", "stranger"} }

// cast is the pods of a story.
type cast struct{ payments, reports, stranger *lab.Pod }

func addPods(l *lab.Lab) cast {
	names := Pods()
	return cast{l.AddPod(names[0]), l.AddPod(names[1]), l.AddPod(names[2])}
}

// Run tells each cloud's stories. It stops at a step that differs from what it narrates.
func Run(out io.Writer, colour bool, clouds []string) error {
	byCloud := map[string][]func(narrator){"aws": {tellAWS, tellFirewall}, "azure": {tellAzure}, "none": {tellNone}}
	var stories []func(narrator)
	for _, cloud := range clouds {
		stories = append(stories, byCloud[cloud]...)
	}
	for _, tell := range stories {
		if err := lab.Run(func(t lab.T) { tell(narrator{t: t, out: out, colour: colour}) }); err != nil {
			return fmt.Errorf("the demo went wrong: %w", err)
		}
	}
	_, err := fmt.Fprintf(out, "That was the real imds-proxy against emulated clouds, and every reply was checked.\n"+
		"To try it with curl: bin/imds-lab shell %s\n", clouds[len(clouds)-1])
	return err
}
