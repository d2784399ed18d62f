// Package hostile builds a node on which one namespace does all that it can to
// harm the others. A scenario judges what they get, and the benchmark times it.
package hostile
