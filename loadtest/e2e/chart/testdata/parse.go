// This file takes the place of cmd/imds-proxy/main.go. The program then parses its
// arguments as usual, but prints the flags' values as JSON instead of running.
package main

import (
	"encoding/json"
	"log"
	"os"

	"github.com/spf13/pflag"
)

func main() {
	cmd, flags, err := newCommand().Find(os.Args[1:])
	if err == nil {
		err = cmd.ParseFlags(flags)
	}
	if err != nil {
		log.Fatal(err)
	}
	values := map[string]string{}
	cmd.Flags().VisitAll(func(flag *pflag.Flag) { values[flag.Name] = flag.Value.(tidyValue).Value.String() })
	if err := json.NewEncoder(os.Stdout).Encode(values); err != nil {
		log.Fatal(err)
	}
}
