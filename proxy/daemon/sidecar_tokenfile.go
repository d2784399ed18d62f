package daemon

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"
)

// maxToken is well above the 20,000 characters that STS accepts.
const maxToken = 64 << 10

// tokenFile is a token that the platform keeps fresh, such as a projected one.
type tokenFile string

// Token reads the file anew. Its audience was chosen where it was mounted.
func (f tokenFile) Token(context.Context, string, string, string, time.Duration) (string, error) {
	return f.read()
}

func (f tokenFile) read() (string, error) {
	file, err := os.Open(string(f))
	if err != nil {
		return "", fmt.Errorf("--token-file: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxToken+1))
	token := strings.TrimSpace(strings.TrimPrefix(string(data), "\ufeff"))
	switch {
	case err != nil:
		return "", fmt.Errorf("--token-file: %w", err)
	case len(data) > maxToken:
		return "", fmt.Errorf("--token-file %s is over the limit of %d bytes", f, maxToken)
	case strings.Count(token, ".") != 2 || strings.ContainsAny(token, " \r\n"):
		// Whatever else it holds must not be sent to the cloud.
		return "", fmt.Errorf("--token-file %s does not hold a JSON Web Token", f)
	}
	return token, nil
}
