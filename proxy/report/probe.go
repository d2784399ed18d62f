package report

// Outcome is what became of a pod's requests to the metadata address.
type Outcome string

// The outcomes.
const (
	// Served: the proxy answered, and knew the pod.
	Served Outcome = "served"
	// Mistaken: the proxy took the pod for another.
	Mistaken Outcome = "mistaken"
	// Rejected: the proxy, or its rules while it is down, refused the pod.
	Rejected Outcome = "refused"
	// Hanging: nothing answered.
	Hanging Outcome = "hanging"
	// Bypass: something other than the proxy answered.
	Bypass Outcome = "bypass"
)

// Probe is what a pod found when it tried the metadata address.
type Probe struct {
	Outcome Outcome `json:"outcome"`
	Diagnosis
}
