package transport

import (
	"bytes"
	"context"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
)

const continueReply = "HTTP/1.1 100 Continue\r\n\r\n"

// A Reply begins as a 500, so that a route which forgets it accepts nobody. In
// saslauthd's protocol only Body is sent.
type Reply struct {
	Status int
	Body   []byte // begins empty, with room that can be appended to
	// Delay holds the reply back, and with it the connection's later requests.
	Delay time.Duration

	header []byte
}

// AddHeader adds a line. Date, Content-Length and Connection are added for the caller.
func (r *Reply) AddHeader(name, value string) {
	r.header = append(append(r.header, name...), ": "...)
	start := len(r.header)
	r.header = append(r.header, value...)
	if strings.IndexByte(value, '\n') >= 0 || strings.IndexByte(value, '\r') >= 0 {
		for i, b := range r.header[start:] {
			if b == '\r' || b == '\n' {
				r.header[start+i] = ' '
			}
		}
	}
	r.header = append(r.header, "\r\n"...)
}

func (r *Reply) reset() {
	if cap(r.Body) > maxIdleBuffer {
		r.Body = nil
	}
	if cap(r.header) > maxIdleBuffer {
		r.header = nil
	}
	*r = Reply{Status: http.StatusInternalServerError, Body: r.Body[:0], header: r.header[:0]}
}

func (x *exchange) appendReply(out, date []byte, last bool) []byte {
	r := &x.reply
	out = strconv.AppendInt(append(out, "HTTP/1.1 "...), int64(r.Status), 10)
	out = append(append(append(out, ' '), http.StatusText(r.Status)...), "\r\n"...)
	out = append(append(out, date...), r.header...)
	if r.Status != http.StatusNoContent {
		out = append(strconv.AppendInt(append(out, "Content-Length: "...), int64(len(r.Body)), 10), "\r\n"...)
	}
	if last {
		out = append(out, "Connection: close\r\n"...)
	} else if x.http10 {
		out = append(out, "Connection: keep-alive\r\n"...)
	}
	out = append(out, "\r\n"...)
	if string(x.Method) == http.MethodHead {
		return out
	}
	return append(out, r.Body...)
}

// A dateLine is the Date header, formatted once a second.
type dateLine struct {
	text  []byte
	until time.Duration
}

func (d *dateLine) at(uptime time.Duration) []byte {
	if uptime >= d.until {
		now := time.Now().UTC()
		d.text = now.AppendFormat(d.text[:0], "Date: "+http.TimeFormat+"\r\n")
		d.until = uptime + time.Second - time.Duration(now.Nanosecond())
	}
	return d.text
}

// ServeHTTP answers a request with a net/http handler, which may wait.
func ServeHTTP(ctx context.Context, handler http.Handler, request *Request, reply *Reply) {
	r := &http.Request{
		Method: string(request.Method), URL: &url.URL{Path: string(request.Path), RawQuery: string(request.Query)},
		Header: make(http.Header), Body: http.NoBody,
	}
	for _, f := range request.headers {
		r.Header.Add(string(f.name), string(f.value))
	}
	reply.Status = http.StatusOK
	w := &responseWriter{reply: reply, header: make(http.Header)}
	handler.ServeHTTP(w, r.WithContext(ctx))
	w.header.Del("Content-Length")
	for name, values := range w.header {
		for _, value := range values {
			reply.AddHeader(name, value)
		}
	}
	reply.Body = w.Bytes()
}

type responseWriter struct {
	bytes.Buffer
	reply  *Reply
	header http.Header
}

func (w *responseWriter) Header() http.Header    { return w.header }
func (w *responseWriter) WriteHeader(status int) { w.reply.Status = status }
