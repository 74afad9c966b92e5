package main

import (
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

// serve answers with 200, but for the request numbered refuseAt.
func serve(t *testing.T, refuseAt int64) (socket string, served *atomic.Int64) {
	socket, served = filepath.Join(t.TempDir(), "s"), new(atomic.Int64)
	l, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Length", "2")
		if _, secret, _ := r.BasicAuth(); served.Add(1) == refuseAt || secret != "correct" {
			w.WriteHeader(http.StatusUnauthorized)
		}
		w.(http.Flusher).Flush() // the reply comes in two parts
		w.Write([]byte("ok"))
	})}
	go server.Serve(l)
	t.Cleanup(func() { server.Close() })
	return socket, served
}

func TestALoadCountsWhatWasServed(t *testing.T) {
	socket, served := serve(t, 0)
	replies, err := httpLoad(socket, authPath, 4, account{"a", "correct"}).during(t.Context(), func() error {
		for deadline := time.Now().Add(time.Minute); served.Load() < 100 && time.Now().Before(deadline); {
			time.Sleep(time.Millisecond)
		}
		return nil
	})
	if err != nil || replies < 100 || int64(replies) != served.Load() {
		t.Errorf("counted %d of %d: %v", replies, served.Load(), err)
	}
}

func TestOneWrongReplyFailsALoad(t *testing.T) {
	socket, _ := serve(t, 50)
	if _, err := httpLoad(socket, authPath, 4, account{"a", "correct"}).rate(t.Context(), time.Minute); err == nil || !strings.Contains(err.Error(), "401") {
		t.Errorf("got %v, want the 401", err)
	}
}

func TestFigures(t *testing.T) {
	if got := (series{10, 40, 9}).over(series{5, 10, 9}); got != 2 {
		t.Errorf("the median ratio is %v, want 2", got)
	}
	for r, want := range map[row]string{
		{value: 2, atLeast: 2}: "met", {value: 1.9, atLeast: 2}: "MISSED",
		{value: 3, atMost: 3}: "met", {value: 3.1, atMost: 3}: "MISSED", {value: 1}: "",
	} {
		if _, got := r.target(); got != want {
			t.Errorf("%+v is %q, want %q", r, got, want)
		}
	}
}

func TestAForgedTokenIsWellFormed(t *testing.T) {
	a := account{"a", string(shadow.GenerateToken())}
	forged := []byte(a.forged().secret)
	if err := secret.Check(forged); err != nil || !secret.Shaped(forged) || a.forged() == a || string(forged[:17]) != a.secret[:17] {
		t.Errorf("%s from %s: %v", forged, a.secret, err)
	}
}
