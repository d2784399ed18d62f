package server

import (
	"fmt"
	"io"
	"sync"
	"testing"
)

// BenchmarkRequests times a request on kept connections, each from another pod of one namespace.
func BenchmarkRequests(b *testing.B) {
	for _, pods := range []int{1, 110} {
		b.Run(fmt.Sprint(pods, " pods"), func(b *testing.B) {
			f := start(b, 1_000_000)
			var clients []client
			for i := range pods {
				f.startPod(fmt.Sprintf("%03d", i))
				clients = append(clients, f.dial())
			}
			b.ReportAllocs()
			b.ResetTimer()
			var sending sync.WaitGroup
			for _, c := range clients {
				sending.Go(func() {
					request, reply := []byte(get), make([]byte, len(answered+"Date: Mon, 02 Jan 2006 15:04:05 GMT\r\n"))
					for range b.N/pods + 1 {
						_, _ = c.Write(request) // if this fails, so does reading
						if _, err := io.ReadFull(c, reply); err != nil {
							b.Error(err)
							return
						}
					}
				})
			}
			sending.Wait()
		})
	}
}
