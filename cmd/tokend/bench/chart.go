package main

import (
	"bytes"
	"fmt"
	"html"
	"os"
)

// A bar is one server's median rate.
type bar struct {
	label string
	rate  float64
	ours  bool
}

func writeChart(path string, bars []bar) error {
	const width, left, longest, top, pitch = 720, 250, 390, 44, 30
	fastest := 0.0
	for _, b := range bars {
		fastest = max(fastest, b.rate)
	}
	var svg bytes.Buffer
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">
<rect width="100%%" height="100%%" fill="white"/>
<text x="12" y="24" font-weight="bold">Requests a second on a unix socket, 32 connections</text>
`, width, top+pitch*len(bars)+4)
	for i, b := range bars {
		y, length, colour := top+pitch*i, int(longest*b.rate/fastest), "#adb5bd"
		if b.ours {
			colour = "#1c64b8"
		}
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text><rect x="%d" y="%d" width="%d" height="20" fill="%s"/><text x="%d" y="%d">%.0fk</text>
`, left-8, y+15, html.EscapeString(b.label), left, y, length, colour, left+length+6, y+15, b.rate/1000)
	}
	svg.WriteString("</svg>\n")
	return os.WriteFile(path, svg.Bytes(), 0o644)
}
